"""The models that heldout trains, and their import from and export to Hugging Face's format.

Read `decoder.py` first: it is the native model. `interface.py` says what any model takes and
returns, and `spec.py` chooses among the native decoder, a transformers model and a user's own.
`hf/` runs the transformers models.
"""
