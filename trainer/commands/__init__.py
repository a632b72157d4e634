"""One module for each command. `cli.py` has their arguments."""
