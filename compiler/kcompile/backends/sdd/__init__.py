"""Compiling with PySDD, in a process of its own."""
