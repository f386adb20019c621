"""Compiling top-down, by search with a cache of components."""
