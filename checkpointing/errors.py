"""The error of this package, and plain words for an error from a file or a disk."""

import errno
import os
from pathlib import Path

_FREE_SPACE = "free some space there, then run the same command again"
_ADVICE = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EROFS: "choose a folder that can be written",
    errno.EACCES: "check its permissions, and those of the folders above it",
    errno.EEXIST: "move it away, or choose another path",
    errno.EISDIR: "a file is needed there",
    errno.ENOTDIR: "a file stands where this path needs a folder",
    errno.ENAMETOOLONG: "choose a shorter name",
}


class CheckpointError(Exception):
    """A checkpoint cannot be written or used. The message says what, where and what to do."""


def describe_os_error(error: OSError) -> str:
    """Returns the path, the cause and what to do, with no errno."""
    if not error.strerror:
        return str(error)
    paths = [str(path) for path in (error.filename, error.filename2) if path is not None]
    where = f"{' -> '.join(paths)}: " if paths else ""
    advice = (paths and broken_link(Path(paths[0]))) or _ADVICE.get(error.errno or 0)
    return f"{where}{error.strerror}" + (f"; {advice}" if advice else "")


def broken_link(path: Path) -> str | None:
    """Describes the link on the way to `path` that leads nowhere, if there is one."""
    for part in (path, *path.parents):
        # Unlike Path's methods, these do not raise at a name that is too long or out of bounds.
        if os.path.islink(part) and not os.path.exists(part):  # noqa: PTH110, PTH114
            return f"{part} is a link to {part.readlink()}, which cannot be reached"
    return None
