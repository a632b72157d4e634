"""The work of each `heldout` command, one module each.

Read `trainer/cli.py` first: it defines the commands' arguments and help.
"""
