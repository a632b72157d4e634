"""Divides a plain, single-device model among ranks with FSDP, TP and PP, applied from outside.

This folder also joins the job's processes and makes their process groups. Read `layout.py` first,
for how ranks are divided, and then `sharding.py`, which applies a layout to a model.
"""
