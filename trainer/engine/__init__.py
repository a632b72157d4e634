"""Runs a batch: its micro-batches and the search for their size, the loss, and the optimizer.

Read `engine.py` first. `batch_plan.py` says how a batch is split, and `backoff.py` how the size of
an `auto` micro-batch is chosen. `gate.py` decides whether an update is made, and `optimizer.py`
makes it, with `adamw.py` or `muon.py` for each group of parameters.
"""
