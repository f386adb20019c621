"""Rules that are finite-state along a sequence: one step is compiled, and serves every length."""
