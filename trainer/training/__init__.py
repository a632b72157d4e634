"""The training step: its batch, its learning rate, what is logged about it, and when to stop.

Read `step.py` first. The forward pass, the backward pass and the optimizer are in `trainer/engine`.
"""
