"""Asks the engine's model for more than a loss: the likelihood of a continuation, or new tokens.

It works on token ids, under any layout, and knows nothing of tasks. Start at `inference.py`.
"""
