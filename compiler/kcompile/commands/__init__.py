"""One module for each subcommand. Each is light to import, and `cli.py` lists them."""
