"""Turns tokens into model input: packs them into rows, blends sources, and loads batches.

Read `row.py` first, then `batch.py`. Validation rows are built in `packing.py` and training rows in
`blend.py`. Batches from a user's own loader come through `synced_loader.py`.
"""
