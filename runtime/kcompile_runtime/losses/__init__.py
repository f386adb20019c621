"""The loss modules, one method a file."""
