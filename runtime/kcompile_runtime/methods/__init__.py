"""Learning methods that are more than a loss."""
