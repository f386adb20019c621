"""Modules that inform a network with facts or with an expert model, one method a file."""
