"""From files to a checked `Program`, and from there to ground formulas."""
