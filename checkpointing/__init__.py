"""Atomic, verified, layout-independent checkpoints."""
