"""Logic embeddings: rules and predictions as vectors, near each other when the rules hold."""
