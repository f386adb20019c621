"""Examples to copy. Each runs as `python -m examples.NAME DATA_FOLDER`."""
