"""Rewrites that shrink a circuit and keep its models."""
