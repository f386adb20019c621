"""Learning methods that use an ontology."""
