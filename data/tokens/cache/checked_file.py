"""Reads parts of a file, and checks each page that it touches against a stored CRC-32.

Checking costs in proportion to what is read, so a corpus of any size starts at once. The file is
not mapped into memory: a map could change after it was checked, and kills the process with SIGBUS
if the file is cut short. Nor is it kept open, as a source may have more files than the limit on
descriptors.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

Span = tuple[int, int]  # start and stop

CHECKSUM_BYTES = 4
_BYTES_AT_ONCE = 1 << 22  # a multiple of every page size


class DamageError(Exception):
    """A file is not as it was when its checksums were taken. The message names it."""


class CheckedFile(NamedTuple):
    """Where one array is stored, and where its checksums are."""

    path: str
    size: int
    page: int  # the bytes that each checksum covers
    checksums: str  # the file that holds them
    checksums_start: int
    seed: int  # differs from file to file, so that one cannot pass for another

    def read(self, spans: Iterable[Span]) -> list[memoryview]:
        """Returns these spans of bytes, or raises `DamageError`."""
        page, found = self.page, []
        try:
            with open(self.path, "rb", 0) as data, open(self.checksums, "rb", 0) as sums:  # noqa: PTH123
                if (size := os.fstat(data.fileno()).st_size) != self.size:
                    raise DamageError(f"{self.path} has {size:,} bytes, not {self.size:,}")
                for start, stop in spans:
                    first, count = start // page, (stop - 1) // page + 1 - start // page
                    at = self.checksums_start + CHECKSUM_BYTES * first
                    pages = memoryview(os.pread(data.fileno(), count * page, first * page))
                    stored = os.pread(sums.fileno(), CHECKSUM_BYTES * count, at)
                    is_short = len(stored) < CHECKSUM_BYTES * count
                    if is_short or self._checksums_of(pages, first) != stored:
                        raise DamageError(
                            f"{self.path} does not match its checksum in bytes {first * page:,} to "
                            f"{min((first + count) * page, self.size):,}"
                        )
                    found.append(pages[start - first * page : stop - first * page])
        except OSError as error:
            raise DamageError(f"{error.filename or self.path}: {error.strerror}") from None
        return found

    def take_checksums(self) -> Iterator[bytes]:
        """Yields the checksums of the file as it is now."""
        with Path(self.path).open("rb") as file:
            for start in range(0, self.size, _BYTES_AT_ONCE):
                yield self._checksums_of(memoryview(file.read(_BYTES_AT_ONCE)), start // self.page)

    def _checksums_of(self, pages: memoryview, first: int) -> bytes:
        # Each starts from its page's number, so that pages cannot change places.
        page, seed = self.page, self.seed + first
        return b"".join(
            [
                zlib.crc32(pages[at : at + page], seed + at // page).to_bytes(CHECKSUM_BYTES)
                for at in range(0, len(pages), page)
            ]
        )
