"""How compiled rules answer: exactly from one circuit, or from the circuits of split rules."""
