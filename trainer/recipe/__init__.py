"""YAML and `key=value` overrides in, one checked `Recipe` out. Nothing here imports torch."""
