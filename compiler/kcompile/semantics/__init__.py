"""From syntax trees to a checked `Program`."""
