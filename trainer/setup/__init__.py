"""Builds each part of a run from its section of the recipe, and connects the parts.

All of that wiring is in this folder. Read `run.py` first, and then `parts.py`.
"""
