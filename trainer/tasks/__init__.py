"""Turns benchmarks and sample prompts into token requests, and a model's answers into metrics.

lm-evaluation-harness defines the prompts and the metrics, and is imported only when a task is
opened. This folder never runs a model. Start at `task.py`, which is all that the rest of the
trainer sees, then `assembly.py`, which has the steps that open a task.
"""
