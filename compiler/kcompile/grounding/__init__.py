"""From a `Program` to ground formulas."""
