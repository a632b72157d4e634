"""Turns documents into tokens: tokenizers, chat templates, the cache and pre-tokenised files.

Read `sources.py` first, which opens a source, and then `corpus.py`, which defines the result. A
corpus reads from a `store.py`, which joins the `shards.py` of a source, each an entry in `cache/`.
"""
