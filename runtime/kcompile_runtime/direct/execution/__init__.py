"""Running stages: with torch operations, or in one pass on the CPU."""
