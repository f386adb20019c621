"""Logic embeddings of random formulas."""
