"""One module for each parser that is fuzzed.

A module defines `case(rng, folder)`, which makes one input in the empty folder, runs the parser on
it and asserts that any result is right. It may set `QUICK_CASES`, the number of seeds that CI runs.
"""
