"""Turns a user's data files into batches. A document goes through the folders in this order:

1. `reading` finds its file, and reads it as text or as a conversation.
2. `tokens` tokenises it once, into a cache, and serves it from there as part of a `Corpus`.
3. `rows` packs it with other documents into rows of `seq_len`, and stacks those into batches.

Between the last two, `holdout` may set some documents aside for validation.

Read `tokens/sources.py` first: its `open_corpus` runs the first two stages. Lengths are often
counted in *pairs*. A pair is one position of a row: an input token and the token that follows it.
"""
