"""Validation: scheduling and scoring the held-out sets, and acting on the results.

Read `rounds.py` first. It runs one validation round and ties the other modules together.
"""
