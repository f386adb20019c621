"""Estimates, proven bounds and valid answers for rules that no one circuit holds."""
