"""Errors that the user can put right, which the command line prints without a traceback."""

import difflib
import errno
import os
from collections.abc import Iterable
from pathlib import Path

from ..checkpointing.errors import CheckpointError
from ..data.errors import DataError


class RunError(Exception):
    """The run cannot start or go on. The message says what, where and what to do."""


class LoneRankError(RunError):
    """An error that only this rank knows of. The other ranks wait until this one exits."""


USER_ERRORS = (RunError, DataError, CheckpointError)

_ADVICE = {
    errno.ENOSPC: "free some space there, then run the same command again",
    errno.EDQUOT: "free some space there, then run the same command again",
    errno.EROFS: "choose a folder that can be written",
    errno.EACCES: "check the owner and permissions of it and of the folders above it",
    errno.EEXIST: "move it away, or choose another path",
    errno.ENOTDIR: "a file stands where this path needs a folder",
    errno.ENAMETOOLONG: "choose a shorter name",
}


def describe(error: BaseException) -> str:
    """Returns the text to show a user. For an OSError that is the path, the cause and advice."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    paths = [str(path) for path in (error.filename, error.filename2) if path is not None]
    cause = error.strerror[0].lower() + error.strerror[1:] if error.errno else error.strerror
    advice = _ADVICE.get(error.errno or 0)
    if paths and (link := _broken_link(Path(paths[0]))):
        advice = f"{link} is a link to {os.readlink(link)}, which cannot be reached"
    return ": ".join(filter(None, [" -> ".join(paths), cause])) + (f"; {advice}" if advice else "")


def _broken_link(path: Path) -> Path | None:
    links = (part for part in (path, *path.parents) if os.path.islink(part))
    return next((link for link in links if not os.path.exists(link)), None)


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Returns "; did you mean X?" to end an error message, or "" if no valid name is close."""
    spellings = {option.lower(): option for option in valid}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
