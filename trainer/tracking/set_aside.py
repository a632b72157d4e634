"""Keeps, in `run_dir/set-aside/`, whatever a job would otherwise erase or overwrite.

Each occasion has a folder there, named after the time and laid out like the run's. The message
comes before the first change, and a file is moved by one rename or copied whole before it is
changed, so a kill at any point loses nothing.
"""

import itertools
import logging
import re
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from ...checkpointing.atomic import naming, replacing
from ...checkpointing.manifest import sync

FOLDER = "set-aside"
INTERRUPTIONS_KEPT = 3
_INTERRUPTED = re.compile(r"\d{8}-\d{6}-\d{6}-interrupted")

log = logging.getLogger(__name__)


class SetAside:
    """One occasion on which files are set aside. It makes its folder only for the first file."""

    def __init__(self, run_dir: Path, reason: str, *, interrupted: bool = False) -> None:
        """`reason` begins the message, which is given only if something is set aside.

        `interrupted` is for work that was never saved and is about to be done again in the same
        way. Every crash leaves some, so it is no cause for a warning, and only the latest is kept.
        """
        self._run_dir, self._reason, self._interrupted = run_dir, reason, interrupted

    def move(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.exists():
                place = self._place_of(path)
                place.parent.mkdir(parents=True, exist_ok=True)
                with naming(path):
                    shutil.move(path, place)  # a rename, unless a link leads to another disk

    def copy(self, path: Path) -> None:
        if path.is_file():
            with naming(path), path.open("rb") as file:
                self.keep(path, iter(lambda: file.read(1 << 20), b""))

    def keep(self, path: Path, parts: Iterable[bytes]) -> None:
        """Stores the parts of the file at `path` that the caller is about to remove from it."""
        place = self._place_of(path)
        with replacing(place) as file:
            file.writelines(parts)
        for folder in place.relative_to(self._run_dir).parents:
            sync(self._run_dir / folder)

    def _place_of(self, path: Path) -> Path:
        place = self._folder / path.relative_to(self._run_dir)
        others = (place.with_name(f"{place.name}.{number}") for number in itertools.count(2))
        return next(p for p in itertools.chain([place], others) if not p.exists())

    @cached_property
    def _folder(self) -> Path:
        root, name = self._run_dir / FOLDER, f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
        folder = root / (f"{name}-interrupted" if self._interrupted else name)
        if self._interrupted:
            note = f"the last {INTERRUPTIONS_KEPT} such folders are kept"
            log.info("%s set aside in %s (%s)", self._reason, folder, note)
            earlier = sorted(p for p in root.glob("*") if _INTERRUPTED.fullmatch(p.name))
            for old in earlier[: 1 - INTERRUPTIONS_KEPT]:
                shutil.rmtree(old, ignore_errors=True)
        else:
            log.warning("%s set aside in %s", self._reason, folder)
        return folder
