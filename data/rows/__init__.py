"""Tokens as model input: packing them into rows, blending sources, and loading batches."""
