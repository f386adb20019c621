"""From constraints to a circuit."""
