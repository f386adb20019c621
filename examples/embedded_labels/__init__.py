"""Logic embeddings of large rule sets over labels."""
