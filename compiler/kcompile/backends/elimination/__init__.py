"""Compiling bottom-up, by dynamic programming along an elimination tree."""
