"""Tokenises conversations through a chat template, and marks only the replies as targets.

A template returns one string. It does not say where the replies are in it, nor what it left out. So
the conversation is rendered a second time with a mark at the end of each piece of text, which shows
where each piece went, or that it was dropped.

Read `renderer.py` first, which calls the other files in order.
"""
