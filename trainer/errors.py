"""Errors that the user can put right, which the command line prints without a traceback."""

import difflib
from collections.abc import Iterable

from ..checkpointing.errors import CheckpointError
from ..data.errors import DataError


class RunError(Exception):
    """The run cannot start or go on. The message says what, where and what to do."""


class LoneRankError(RunError):
    """Only this rank knows of it. The others are left waiting until this one exits."""


USER_ERRORS = (RunError, DataError, CheckpointError)


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """The nearest valid name as the end of a message, or nothing if none is near."""
    spellings = {option.lower(): option for option in valid}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
