"""Runs the models of the optional `transformers` package. Start at `model.py`."""
