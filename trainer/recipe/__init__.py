"""Turns a YAML file and `key=value` overrides into one validated `Recipe`.

Read `recipe.py` first. Nothing here imports torch, so a mistake in a recipe is reported at once.
"""
