"""Files in, rows of tokens out: readers, tokenizers, the token cache, packing and blends."""
