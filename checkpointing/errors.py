class CheckpointError(Exception):
    """A checkpoint cannot be written or used. The message says what, where and what to do."""
