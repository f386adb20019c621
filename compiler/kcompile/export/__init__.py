"""Writing rules and circuits for other tools."""
