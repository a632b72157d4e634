"""Reads the rows of a CSV or TSV file as records."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from ..config import Source
from ..errors import RecordError
from .headers import find_header, is_wanted
from .limits import MAX_RECORD_CHARACTERS
from .lines import numbered_lines


def read_table(
    text: TextIO, source: Source, usual: str, fields: Sequence[str], skip_titles: bool
) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    top, lines = find_header(numbered_lines(text), source.delimiter, usual, fields, skip_titles)
    number, delimiter = top.number, top.delimiter
    reader = csv.reader(
        (line for _, line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if source.quoted is False else csv.QUOTE_MINIMAL,
        # A space after a delimiter is part of the text, unless the header is written as `a, b`.
        skipinitialspace=top.is_spaced,
        strict=True,
    )
    first = number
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
            if header.count(name) > 1 and is_wanted(name, fields):
                raise RecordError(f'two columns are named "{name}"; rename one', first)
        first = number + reader.line_num
        for row in reader:
            if row == header:
                raise RecordError("the header is repeated here; remove it", first)
            if len(row) > 1 or (row and not row[0].isspace()):
                _check_row(row, len(header), delimiter, source, first)
                yield first, dict(zip(header, row, strict=False))
            first = number + reader.line_num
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
