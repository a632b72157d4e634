"""The process mesh, and FSDP, TP and PP applied to a plain model from outside."""
