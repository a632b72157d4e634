"""Changes that are made to a plain model before it is sharded. Read `transforms.py` first."""
