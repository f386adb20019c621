"""Data files: tables, lists and DIMACS."""
