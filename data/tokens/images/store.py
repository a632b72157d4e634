"""Keeps, in a cache entry, what it takes to read each image of a source again.

An image in a file of its own is kept as its path. One inside a data file is copied, still encoded,
because Parquet and compressed files cannot be read at a random place. A hash of each image's
content identifies it, and shows when its file has changed since the source was tokenised.
"""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from stat import S_ISREG

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError, RecordError
from ...reading.images import ImageValue
from ..cache.folder import CLOCK_TICK_NS, stamp
from ..shards import Shard
from ..store import Ints, TokenStore
from .processor import ImageProcessor, Processed

# One entry for each image, in order. `start` is that of its document in the shard's index.
# `offset` and `size` locate its path or its content in the stored bytes.
IMAGES = np.dtype(
    [(name, "<i8") for name in ("start", "file", "line", "offset", "size", "is_path")]
    + [("stamp", "<u8"), ("digest", "V32")]
)
_TABLE, _BYTES = "images.bin", "image_bytes.bin"
_AT_ONCE = 256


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
            if not S_ISREG(path.stat().st_mode):  # Reading a pipe might never end.
                raise OSError(0, "it is not a file")
            before = _stamp_of(path)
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
        with (self._folder / _TABLE).open("ab") as table:
            table.write(np.array(entries, IMAGES).tobytes())


class ImageStore:
    """The images of one source. A document is named by its `start` in the corpus's index."""

    def __init__(self, store: TokenStore, processor: ImageProcessor) -> None:
        self._store, self.processor, self._cwd = store, processor, Path.cwd()
        sizes = [summary.arrays.get(_TABLE, (0,))[0] for summary in store.summaries]
        self._first = np.cumsum([0, *sizes]) // IMAGES.itemsize  # each shard's first image
        starts = [entries["start"] + store.first_token[k] for k, entries in self._table()]
        self._starts = np.concatenate([np.empty(0, np.int64), *starts])

    def __len__(self) -> int:
        return len(self._starts)

    def counts(self, starts: Ints) -> Ints:
        """Returns how many images each document has."""
        return self._starts.searchsorted(starts, "right") - self._starts.searchsorted(starts)

    def digests(self, start: int) -> bytes:
        return self._of_document(start)[1]["digest"].tobytes()

    def content(self) -> str:
        """Returns a hash of the images, and of which document each is in."""
        digest = hashlib.sha256()
        for shard, entries in self._table():
            for start, image in entries[["start", "digest"]].tolist():
                digest.update(f"{start + self._store.first_token[shard]} {image.hex()}".encode())
        return digest.hexdigest()

    def changes(self) -> dict[Shard, str]:
        """Returns, for each shard with any, a hash of the files that are not as when tokenised."""

        def changed(shard: int, entries: NDArray[np.void]) -> tuple[int, bytes]:
            entries = entries[entries["is_path"] != 0]
            found = [
                (entry, self._load(shard, entry, path))
                for entry, path in zip(entries, self._stored(shard, entries), strict=True)
                if not self._is_untouched(shard, entry, path)
            ]
            return shard, b"".join(
                f"{entry['offset']} {image.digest.hex()}".encode()
                for entry, image in found
                if image.digest != bytes(entry["digest"])
            )

        differences: dict[Shard, bytes] = defaultdict(bytes)
        with ThreadPoolExecutor(8) as pool:  # A network file system answers many requests at once.
            for shard, found in pool.map(lambda part: changed(*part), self._table()):
                differences[self._store.shards[shard]] += found
        return {shard: hashlib.sha256(d).hexdigest() for shard, d in differences.items() if d}

    def process(self, start: int) -> Processed:
        """Runs the processor on a document's images."""
        shard, entries = self._of_document(start)
        stored = zip(entries, self._stored(shard, entries), strict=True)
        images = [self._load(shard, *each) for each in stored]
        try:
            for entry, image in zip(entries, images, strict=True):
                if image.digest != bytes(entry["digest"]):
                    raise RecordError(
                        f"the image {image.path!r} changed during the run; restore it"
                    )
            text = " ".join([self.processor.placeholder] * len(images))
            return self.processor.process(text, [image.content for image in images])
        except RecordError as error:
            raise self._located(shard, entries[0], error) from None

    def _table(self) -> Iterator[tuple[int, NDArray[np.void]]]:
        """Yields all the images' entries, a few at a time, with their shard."""
        for shard, (first, stop) in enumerate(pairwise(self._first.tolist())):
            for at in range(first, stop, _AT_ONCE):
                yield shard, self._entries(shard, at, min(at + _AT_ONCE, stop))

    def _of_document(self, start: int) -> tuple[int, NDArray[np.void]]:
        shard = int(self._store.first_token.searchsorted(start, "right")) - 1
        return shard, self._entries(shard, *self._starts.searchsorted([start, start + 1]).tolist())

    def _entries(self, shard: int, first: int, stop: int) -> NDArray[np.void]:
        if first == stop:
            return np.empty(0, IMAGES)
        start, end = ((np.array([first, stop]) - self._first[shard]) * IMAGES.itemsize).tolist()
        return np.frombuffer(self._read(shard, _TABLE, [(start, end)])[0], IMAGES)

    def _stored(self, shard: int, entries: NDArray[np.void]) -> list[bytes]:
        """Returns each image's path or content."""
        spans = [(at, at + size) for at, size in entries[["offset", "size"]].tolist()]
        return list(map(bytes, self._read(shard, _BYTES, spans)))

    def _read(self, shard: int, name: str, spans: list[tuple[int, int]]) -> list[memoryview]:
        return self._store.shards[shard].read(lambda entry: entry.file(name).read(spans))

    def _data_file(self, shard: int, entry: np.void) -> Path:
        file: Path = self._store.shards[shard].files[entry["file"]].path
        return file

    def _is_untouched(self, shard: int, entry: np.void, stored: bytes) -> bool:
        path = _resolved(os.fsdecode(stored), self._cwd / self._data_file(shard, entry))
        with suppress(DataError):
            return bool(entry["stamp"]) and _stamp_of(path) == int(entry["stamp"])
        return False

    def _load(self, shard: int, entry: np.void, stored: bytes) -> LoadedImage:
        value = os.fsdecode(stored) if entry["is_path"] else stored
        try:
            return LoadedImage.of(value, self._cwd / self._data_file(shard, entry))
        except RecordError as error:
            raise self._located(shard, entry, error) from None

    def _located(self, shard: int, entry: np.void, error: RecordError) -> DataError:
        return DataError(f"{self._data_file(shard, entry)}:{entry['line']}: {error}")
