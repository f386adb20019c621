"""From the rules as written to stages of tensor operations."""
