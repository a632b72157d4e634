"""Errors that the user can put right, which the command line prints without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

from ..checkpointing.errors import CheckpointError, describe_os_error
from ..data.errors import DataError


class RunError(Exception):
    """The run cannot start or go on. The message says what, where and what to do."""


class LoneRankError(RunError):
    """An error that only this rank knows of. The other ranks wait until this one exits."""


USER_ERRORS = (RunError, DataError, CheckpointError)


def describe(error: BaseException) -> str:
    """Returns the text to show a user. For an OSError that is the path, the cause and advice."""
    return describe_os_error(error) if isinstance(error, OSError) else str(error)


def listed(names: Sequence[str], most: int = 10) -> str:
    """Joins the first `most` names for a message, and counts the rest."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Returns "; did you mean X?" to end an error message, or "" if no valid name is close."""
    spellings = {option.lower(): option for option in valid}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
