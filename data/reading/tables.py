"""Reads the rows of a CSV or TSV file as records."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TextIO

from ..config import Source
from ..errors import RecordError
from .headers import find_header, is_wanted
from .limits import MAX_RECORD_CHARACTERS, MAX_RECORD_VALUES, too_large
from .lines import checked, numbered_blocks, numbered_lines

_LINE = re.compile(r".*\n|.+")


class _RowFeed:
    """Hands a table's lines to the csv module, which sets no limit on the size of a row."""

    def __init__(self, blocks: Iterator[tuple[int, str]], delimiter: str, number: int) -> None:
        self._blocks, self._delimiter = blocks, delimiter
        self._row_start = self._next_line = number
        self._size = self._cells = 0

    def start_row(self) -> int:
        """Call this after each row. Returns the line on which the next one starts."""
        self._row_start, self._size, self._cells = self._next_line, 0, 0
        return self._row_start

    def __iter__(self) -> Iterator[str]:
        # Only a quoted cell carries a row past a line's end. Its text waits here for the next
        # quote, as the csv module would take four bytes for each character of an endless cell.
        waiting: list[str] = []
        for number, block in self._blocks:
            if self._size and '"' not in block:
                waiting.append(self._admitted(block, number))
                continue
            yield from waiting
            waiting.clear()
            for at, line in enumerate(_LINE.findall(block), number):
                self._next_line = at + 1
                yield self._admitted(line, at)

    def _admitted(self, text: str, number: int) -> str:
        self._size += len(text)
        self._cells += text.count(self._delimiter)
        if self._size > MAX_RECORD_CHARACTERS:
            raise RecordError(
                f"a record is over the limit of {MAX_RECORD_CHARACTERS:,} characters; divide it, "
                "or close its quote",
                self._row_start,
            )
        if self._cells > MAX_RECORD_VALUES:
            raise too_large(MAX_RECORD_VALUES, "delimiters", self._row_start)
        return checked(text, number)


def read_table(
    text: TextIO, source: Source, usual: str, fields: Sequence[str], skip_titles: bool
) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    top, held = find_header(numbered_lines(text), source.delimiter, usual, fields, skip_titles)
    delimiter = top.delimiter
    rest = numbered_blocks(text, top.number + len(held))
    feed = _RowFeed(chain(held, rest), delimiter, top.number)
    reader = csv.reader(
        feed,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if source.quoted is False else csv.QUOTE_MINIMAL,
        # A space after a delimiter is part of the text, unless the header is written as `a, b`.
        skipinitialspace=top.is_spaced,
        strict=True,
    )
    first = top.number
    try:
        header = next(reader, [])
        if header and fields and not any(is_wanted(name, fields) for name in header):
            found = ", ".join(f'"{name[:60]}"' for name in header[:30])
            raise RecordError(
                f'no column "{fields[0]}" (found: {found}); name the column in the recipe, as '
                "with text_field, or start any lines above the header with #",
                first,
            )
        for name in header:
            if is_wanted(name, fields) and header.count(name) > 1:
                raise RecordError(f'two columns are named "{name}"; rename one', first)
        first = feed.start_row()
        for row in reader:
            if row == header:
                raise RecordError("the header is repeated here; remove it", first)
            if len(row) > 1 or (row and not row[0].isspace()):
                _check_row(row, len(header), delimiter, source, first)
                yield first, dict(zip(header, row, strict=False))
            first = feed.start_row()
    except csv.Error as error:
        raise RecordError(
            f'unbalanced quotes ({error}); if " is ordinary text in this file, set quoted: false',
            first,
        ) from None


def _check_row(row: list[str], width: int, delimiter: str, source: Source, line: int) -> None:
    if len(row) < width or any(row[width:]):
        raise RecordError(
            f"{len(row)} cells, but the header has {width}; quote any text that holds "
            f"{delimiter!r} or a line break, or set delimiter",
            line,
        )
    if delimiter == "\t" and width > 1 and source.quoted is None:
        parts = "\t".join(row[:width]).split("\n")
        if len(parts) > 1 and all(part.count("\t") == width - 1 for part in parts):
            raise RecordError(
                f"a quote joins {len(parts)} lines that each look like a row; set quoted: false "
                "if they are rows, or quoted: true if they are one",
                line,
            )
