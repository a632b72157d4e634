"""The token cache, in which each data file is tokenised and indexed once.

`folder.py` is the cache as a whole, and `entry.py` is what it holds for one file. Every byte is
read through `checked_file.py`, so damage is found when it is read, and never used.
"""
