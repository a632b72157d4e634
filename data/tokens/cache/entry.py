"""Defines `CacheEntry`: the folder that holds one data file's tokens and index.

Nothing is synced to disk. What a power cut tears fails its checksums, and is built again.
"""

import hashlib
import os
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from .checked_file import CheckedFile
from .sealed_json import read_sealed, write_sealed

TOKENS, ROLES = "tokens.bin", "roles.bin"
SUMMARY = "summary"
_CHECKSUMS = "checksums.bin"
_PAGE = 2048  # for all but tokens and roles
_TOKEN_PAGES = (1 << 8, 1 << 16)  # the smallest and the largest
_DOCUMENTS_IN_A_PAGE = 4  # at least, so that checksums take at most a byte for each


@dataclass(slots=True)
class Summary:
    """What is known of an entry without reading its arrays."""

    key: str = ""  # the name of its folder
    content: str = ""  # One key may give several, as images are not among a key's inputs.
    origin: str = ""  # the data file that it was first made from
    documents: int = 0
    targets: int = 0
    tokens: int = 0  # the stored ones, including any between documents
    dtype: str = ""
    header: int = 0  # the bytes before a token file's first id
    highest_id: int = 0
    remainders: list[tuple[int, int]] = field(default_factory=list)  # see remainders.py
    groups: list[str] = field(default_factory=list)  # the values of `split_by`
    skipped: int = 0
    first_skipped: tuple[int, int] | None = None  # file number, line
    last_in_replies: list[int] = field(default_factory=list)  # special tokens
    inside_replies: list[int] = field(default_factory=list)
    unseen_fields: list[str] = field(default_factory=list)
    # For each thing to warn of: the advice, the count of documents, and the first's file and line.
    notices: dict[str, tuple[str, int, int, int]] = field(default_factory=dict)
    # For each array: its size, its page size, and where its checksums start.
    arrays: dict[str, tuple[int, int, int]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class CacheEntry:
    folder: str  # a Path would take several times the memory, and a source has thousands
    summary: Summary
    token_file: str | None  # the user's own, which stands in for tokens.bin

    @classmethod
    def load(cls, folder: Path, token_file: str | None) -> "CacheEntry | None":
        """Returns None if the entry is missing, or its summary or sizes show damage."""
        if not (saved := read_sealed(folder / SUMMARY)) or saved["key"] != folder.name:
            return None
        entry = cls(str(folder), Summary(**saved), token_file)
        try:
            whole = all(os.stat(file.path).st_size == file.size for file in entry.files())  # noqa: PTH116
        except OSError:
            return None
        return entry if whole else None

    def file(self, name: str) -> CheckedFile:
        path = self.token_file if self.token_file and name == TOKENS else f"{self.folder}/{name}"
        size, page, start = self.summary.arrays[name]
        seed = zlib.crc32((self.summary.content + name).encode())
        return CheckedFile(path, size, page, f"{self.folder}/{_CHECKSUMS}", start, seed)

    def files(self) -> list[CheckedFile]:
        return [self.file(name) for name in self.summary.arrays]

    def seal(self) -> None:
        """Writes the checksums of the arrays in the folder, and then the summary."""
        folder, summary = Path(self.folder), self.summary
        facts = summary.key, summary.documents, summary.targets, summary.remainders
        summary.content = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
        sizes[TOKENS] = summary.header + summary.tokens * np.dtype(summary.dtype).itemsize
        wanted = _DOCUMENTS_IN_A_PAGE * sizes[TOKENS] // max(summary.documents, 1)
        token_page = int(np.clip(1 << wanted.bit_length(), *_TOKEN_PAGES))
        with (folder / _CHECKSUMS).open("wb") as checksums:
            for name, size in sizes.items():
                page = token_page if name in (TOKENS, ROLES) else _PAGE
                summary.arrays[name] = size, page, checksums.tell()
                checksums.writelines(self.file(name).take_checksums())
        write_sealed(folder / SUMMARY, asdict(summary))
