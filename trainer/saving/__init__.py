"""Decides when a run is saved and what goes in its checkpoint, and restores a user's loaders.

Read `saver.py` first. The top-level `checkpointing` folder writes and reads the files themselves.
"""
