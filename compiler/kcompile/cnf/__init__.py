"""Ground rules as constraints, and the questions that a SAT solver answers about them."""
