"""Turns documents into tokens: tokenizers, chat templates, the cache and pre-tokenised files.

Read `sources.py` first, which opens a source, and then `corpus.py`, which defines the result.
"""
