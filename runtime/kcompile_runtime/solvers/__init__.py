"""Questions for a solver: SAT, MaxSAT and projection."""
