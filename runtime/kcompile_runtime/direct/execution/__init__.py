"""Running stages: with torch operations, in one pass on the CPU, or in one launch on a card."""
