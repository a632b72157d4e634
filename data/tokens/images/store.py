"""Keeps, in a cache entry, what it takes to read each image of a source again.

An image in a file of its own is kept as its path. One inside a data file is copied, still encoded,
because Parquet and compressed files cannot be read at a random place. A hash of each image's
content identifies it, and shows when its file has changed since the source was tokenised.
"""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError, RecordError
from ...reading.images import ImageValue
from ..cache import CLOCK_TICK_NS, stamp
from ..mapped_file import MappedFile
from .processor import ImageProcessor, Processed

# One entry for each image, in order. `start` is that of its document in the corpus's index.
# `offset` and `size` locate its path or its content in the stored bytes.
IMAGES = np.dtype(
    [(name, "<i8") for name in ("start", "file", "line", "offset", "size", "is_path")]
    + [("stamp", "<u8"), ("digest", "V32")]
)
_TABLE, _BYTES = "images.bin", "image_bytes.bin"


@dataclass(frozen=True)
class LoadedImage:
    content: bytes
    digest: bytes
    path: str | None = None  # as the record gives it
    stamp: int = 0  # changes when the file does; 0 if that cannot be relied on

    @classmethod
    def of(cls, value: ImageValue, data_file: Path) -> "LoadedImage":
        if isinstance(value, bytes):
            return cls(value, hashlib.sha256(value).digest())
        path = _resolved(value, data_file)
        try:
            before = _stamp_of(path)
            if not path.is_file():  # Reading a pipe might never end.
                raise OSError(0, "it is not a file")
            content = path.read_bytes()
        except (OSError, ValueError) as error:
            raise RecordError(
                f"cannot read the image {str(path)[:300]!r} ({getattr(error, 'strerror', error)}); "
                "give its path from the data file's folder, embed its bytes, or remove this record"
            ) from None
        return cls(content, hashlib.sha256(content).digest(), value, before)


def _resolved(path: str, data_file: Path) -> Path:
    return data_file.parent / (Path(path).expanduser() if path.startswith("~/") else path)


def _stamp_of(path: Path) -> int:
    state = stamp(path)
    if time.time_ns() - state[2] <= CLOCK_TICK_NS:  # A second write might leave the times alone.
        return 0
    return int.from_bytes(hashlib.sha256(str(state).encode()).digest()[:8])


class ImageWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._size = folder, 0
        self._offsets: dict[bytes, int] = {}  # Many conversations may be about one image.
        self._digest = hashlib.sha256()

    @property
    def content(self) -> str:
        """A hash of the images and of which document each is in. It is empty if there are none."""
        return self._digest.hexdigest() if self._size else ""

    def add(self, documents: NDArray[np.void], images: Sequence[Sequence[LoadedImage]]) -> None:
        """Stores the images of each of these entries of the index."""
        if not any(images):
            return
        entries = []
        with (self._folder / _BYTES).open("ab") as stored:
            for document, own in zip(documents, images, strict=True):
                for image in own:
                    is_path = image.path is not None
                    kept = image.content if image.path is None else os.fsencode(image.path)
                    if (key := kept if is_path else image.digest) not in self._offsets:
                        self._offsets[key] = self._size
                        self._size += stored.write(kept)
                    place = *document[["start", "file", "line"]].tolist(), self._offsets[key]
                    entries.append((*place, len(kept), is_path, image.stamp, image.digest))
                    self._digest.update(f"{place[0]} {image.digest.hex()}".encode())
        with (self._folder / _TABLE).open("ab") as table:
            table.write(np.array(entries, IMAGES).tobytes())


class ImageStore:
    """The images of one source. A document is named by its `start` in the index."""

    def __init__(self, folder: Path, files: Sequence[Path], processor: ImageProcessor) -> None:
        self._table = MappedFile(folder / _TABLE, IMAGES)
        self._bytes = MappedFile(folder / _BYTES, np.dtype("u1"))
        self._files = [(str(file), file.absolute()) for file in files]
        self._starts = np.array(self._table.array["start"])
        _ = self._bytes.array  # mapped at once, so that the run survives a cleared cache
        self.processor = processor

    @classmethod
    def find(
        cls, folder: Path, files: Sequence[Path], processor: ImageProcessor
    ) -> "ImageStore | None":
        return cls(folder, files, processor) if (folder / _TABLE).exists() else None

    def counts(self, starts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns how many images each document has."""
        return self._starts.searchsorted(starts, "right") - self._starts.searchsorted(starts)

    def digests(self, start: int) -> bytes:
        return self._entries(start)["digest"].tobytes()

    def changes(self) -> str | None:
        """Returns a hash of the files that differ from what was tokenised, or None if none does."""

        def changed(entries: NDArray[np.void]) -> list[bytes]:
            found = ((e, self._load(e)) for e in entries if not self._is_untouched(e))
            return [
                f"{entry['offset']} {image.digest.hex()}".encode()
                for entry, image in found
                if image.digest != bytes(entry["digest"])
            ]

        files = self._table.array[self._table.array["is_path"] != 0]
        with ThreadPoolExecutor(8) as pool:  # A network file system answers many requests at once.
            parts = pool.map(changed, np.array_split(files, len(files) // 256 + 1))
            found = b"".join(digest for part in parts for digest in part)
        return hashlib.sha256(found).hexdigest() if found else None

    def process(self, start: int) -> Processed:
        """Runs the processor on a document's images."""
        entries = self._entries(start)
        images = [self._load(entry) for entry in entries]
        try:
            for entry, image in zip(entries, images, strict=True):
                if image.digest != bytes(entry["digest"]):
                    name = repr(image.path) if image.path else "in the token cache"
                    raise RecordError(f"the image {name} changed during the run; restore it")
            text = " ".join([self.processor.placeholder] * len(images))
            return self.processor.process(text, [image.content for image in images])
        except RecordError as error:
            raise self._located(entries[0], error) from None

    def _entries(self, start: int) -> NDArray[np.void]:
        return self._table.array[slice(*self._starts.searchsorted([start, start + 1]))]

    def _stored(self, entry: np.void) -> bytes:
        return self._bytes.array[entry["offset"] : entry["offset"] + entry["size"]].tobytes()

    def _is_untouched(self, entry: np.void) -> bool:
        path = _resolved(os.fsdecode(self._stored(entry)), self._files[entry["file"]][1])
        try:
            return bool(entry["stamp"]) and _stamp_of(path) == int(entry["stamp"])
        except OSError:
            return False

    def _load(self, entry: np.void) -> LoadedImage:
        value = os.fsdecode(self._stored(entry)) if entry["is_path"] else self._stored(entry)
        try:
            return LoadedImage.of(value, self._files[entry["file"]][1])
        except RecordError as error:
            raise self._located(entry, error) from None

    def _located(self, entry: np.void, error: RecordError) -> DataError:
        return DataError(f"{self._files[entry['file']][0]}:{entry['line']}: {error}")
