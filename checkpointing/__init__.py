"""Saves and loads checkpoints that are atomic, verified and independent of the parallel layout.

Each rank writes blocks (rectangular slices) of the tensors that it holds, and an index records
where each block belongs in its whole tensor. A job on any other layout can then assemble its own
shards from the blocks that overlap them. Read `store.py` first, then `checkpoint.py` for loading.
"""
