class DataError(Exception):
    """A problem with the user's data. The message says what, where and what to do."""
