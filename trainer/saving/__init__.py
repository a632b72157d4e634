"""When a run is saved, what goes in its checkpoint, and whether it may be resumed."""
