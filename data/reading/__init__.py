"""Finds a source's files, and reads each file format into text or conversations.

Read `files.py` first, which lists the files. `readers.py` then parses a file into records, and
`records.py` and `conversations.py` take the text or the messages out of each record.
"""
