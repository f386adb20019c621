"""Rows of any length, and factors: a call is compacted, then padded to a size that is compiled."""
