"""From a user's files to batches. A document passes through the folders in this order:

1. `reading` finds its file, and reads it as text or as a conversation.
2. `tokens` tokenises it once, into a cache, and serves it from there as part of a `Corpus`.
3. `rows` packs it with other documents into rows of `seq_len`, and stacks those into batches.
"""
