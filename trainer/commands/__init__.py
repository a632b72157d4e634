"""The commands that neither train nor score."""
