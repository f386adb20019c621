"""Compiling bottom-up, by combining decision diagrams."""
