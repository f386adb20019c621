"""OBO and OWL files as axioms, and those as programs."""
