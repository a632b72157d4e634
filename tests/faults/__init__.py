"""The fault test: real runs meet kills, hangups, full disks and damaged files, and lose nothing.

Start at `rounds.py`. `scripts/fault_test.py` runs many rounds, and `test_faults.py` runs a few.
"""
