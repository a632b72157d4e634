"""Puts a conversation's images through the model's own processor.

A chat template writes one placeholder for each image, and the processor expands that into the
tokens that stand for the image. That is done once, when the source is tokenised. The pixel tensors
are far larger than the image files, so they are not cached, but made again whenever a row is read.

Read `processor.py` first. `expansion.py` applies it to a rendered conversation, and `store.py`
keeps what it takes to find each image again.
"""
