"""Streams the records of a data file in bounded memory, each with its line or record number."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TextIO

import pyarrow as pa

from ..config import Source
from ..errors import DataError
from .files import DataFile
from .limits import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_CHARACTERS

Records = Iterator[tuple[int, Any]]

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_CHUNK = 1 << 20


class RecordError(Exception):
    """A problem with one record. The code that catches it adds the file and line to the message."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def read_records(file: DataFile, source: Source, fields: Sequence[str]) -> Records:
    """Yields each record of a file, with its line or record number.

    `fields` names the fields that the caller may use. They decide which Parquet or Arrow columns
    are read, and help to detect the delimiter of a CSV or TSV file.
    """
    try:
        if file.format in ("parquet", "arrow"):
            yield from _columnar(file, fields)
            return
        stream = pa.input_stream(str(file.path), compression=file.compression)
        # Bad bytes are let through as surrogates here, to be reported with their line.
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
            if file.format == "json":
                yield from _json(text)
            elif file.format == "text":
                yield from _text(text, source)
            else:
                yield from _table(text, source, "\t" if file.format == "tsv" else ",", fields)
    except RecordError as error:
        raise DataError(f"{file.path}:{error.line}: {error}") from None
    except (OSError, pa.ArrowException) as error:
        raise DataError(
            f"{file.path}: cannot be read as {file.compression or file.format} ({error}); "
            "check that the file is whole and is what its name says"
        ) from None


def _checked(text: str, line: int) -> str:
    try:
        if not text.isascii():
            text.encode()
        bad = text.find("\0", 0, 4) if line == 1 else -1  # UTF-16 of ASCII is valid UTF-8
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        raise RecordError("not UTF-8 text; save the file as UTF-8", line + text.count("\n", 0, bad))
    return text


def _lines(text: TextIO, number: int = 1) -> Iterator[tuple[int, str]]:
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise _too_long(number)
        yield number, _checked(line, number)
        number += 1


def _too_long(line: int) -> RecordError:
    return RecordError(
        f"a record is over the limit of {MAX_RECORD_CHARACTERS:,} characters; divide it", line
    )


def _text(text: TextIO, source: Source) -> Records:
    if source.documents == "line":
        yield from ((n, line.removesuffix("\n")) for n, line in _lines(text) if line.strip())
        return
    if source.documents != "paragraph" and source.separator is None:
        yield 1, _checked(text.read(MAX_DOCUMENT_CHARACTERS + 1), 1)
        return
    separator = (source.separator or "").strip()
    held: list[str] = []
    first = size = 0
    for number, line in chain(_lines(text), [(0, separator)]):
        if line.strip() != separator and (held or line.strip()):
            first = first if held else number
            held.append(line)
            size += len(line)
        if held and (line.strip() == separator or size > MAX_RECORD_CHARACTERS):
            yield first, "".join(held).rstrip("\n")
            held, size = [], 0


def _json(text: TextIO) -> Records:
    """Reads JSON Lines or a JSON array. The content decides which, as extensions are unreliable."""
    number = 1
    while (start := text.read(1)).isspace():
        number += start == "\n"
    if start == "[":
        yield from _json_values(text, "", number, in_array=True)
        return
    lines = _lines(text, number)
    first = _checked(start, number) + next(lines, (number, ""))[1]
    if first.strip() == "{":  # indented objects, one after another
        yield from _json_values(text, first, number, in_array=False)
        return
    for at, line in chain([(number, first)], lines):
        # Concatenating files leaves each file's byte-order mark at the start of a line.
        if line := line.lstrip("\ufeff").rstrip():
            try:
                yield at, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _bad_json(error, at) from None


def _json_values(text: TextIO, held: str, line: int, *, in_array: bool) -> Records:
    decoder, at, ended = json.JSONDecoder(), 0, False
    while True:
        gap = _BETWEEN_VALUES.match(held, at)
        assert gap is not None
        line, at = line + gap[0].count("\n"), gap.end()
        if at == len(held) and ended:
            if in_array:
                raise RecordError("the JSON array is not closed; the file may be cut short", line)
            return
        if in_array and held.startswith("]", at):
            if (held[at + 1 :] + text.read(_CHUNK)).strip():
                raise RecordError(
                    "more follows the JSON array; write one array, or one object to a line", line
                )
            return
        try:
            value, end = decoder.raw_decode(held, at)
        except (ValueError, RecursionError) as error:
            # The value may just be incomplete. Doubling the buffer keeps retries to linear time.
            where = line + held.count("\n", at, getattr(error, "pos", at))
            if ended or len(held) - at > MAX_RECORD_CHARACTERS:
                complete = ended or not str(error).startswith("Unterminated")
                raise (_bad_json(error, where) if complete else _too_long(line)) from None
            more = text.read(max(_CHUNK, len(held) - at))
            held, at, ended = _checked(held[at:] + more, line), 0, not more
        else:
            yield line, value
            line, at = line + held.count("\n", at, end), end


def _bad_json(error: Exception, line: int) -> RecordError:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')}, near {near!r}"
    else:
        cause = "nested too deeply" if isinstance(error, RecursionError) else str(error)
    return RecordError(f"not valid JSON ({cause}); correct or remove this record", line)


def _table(text: TextIO, source: Source, usual: str, fields: Sequence[str]) -> Records:
    lines = _lines(text)
    number, top = next(((n, line) for n, line in lines if line.strip(",;\t \n")), (1, ""))
    delimiter = source.delimiter
    if declared := re.fullmatch(r"sep=(.)\n", top):  # Excel's way to declare the delimiter
        delimiter = delimiter or declared[1]
        number, top = next(lines, (number, ""))
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    delimiter = delimiter or _delimiter(top, usual, fields)
    reader = csv.reader(
        chain([top], (line for _, line in lines)),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if source.quoted is False else csv.QUOTE_MINIMAL,
        # A space after a delimiter is part of the text, unless the header is written as `a, b`.
        skipinitialspace=top.count(f"{delimiter} ") == top.count(delimiter) > 0,
        strict=True,
    )
    first = number
    try:
        header = next(reader)
        if header and not any(_is_wanted(name, fields) for name in header):
            found = ", ".join(f'"{name[:60]}"' for name in header[:30])
            raise RecordError(
                f'no column "{fields[0]}" (found: {found}); name the column in the recipe, as '
                "with text_field, or remove any lines above the header",
                first,
            )
        for name in header:
            if header.count(name) > 1 and _is_wanted(name, fields):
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


def _delimiter(header: str, usual: str, fields: Sequence[str]) -> str:
    def merit(delimiter: str) -> tuple[bool, int]:
        cells = next(csv.reader([header], delimiter=delimiter))
        return any(_is_wanted(cell, fields) for cell in cells), len(cells)

    return max([usual, ",", ";", "\t", "|"], key=merit)


def _is_wanted(column: str, fields: Sequence[str]) -> bool:
    prefix = f"{column.strip().casefold()}."
    return any(f"{field.strip().casefold()}.".startswith(prefix) for field in fields)


def _columnar(file: DataFile, fields: Sequence[str]) -> Records:
    import pyarrow.parquet as pq

    with pa.OSFile(str(file.path)) as stream:
        if file.format == "parquet":
            table = pq.ParquetFile(stream, buffer_size=_CHUNK, pre_buffer=False)
            names = table.schema_arrow.names
            batches = table.iter_batches(256, columns=[n for n in names if _is_wanted(n, fields)])
        elif stream.read_at(6, 0) == b"ARROW1":
            stream.seek(0)
            table = pa.ipc.open_file(stream)
            names, batches = (
                table.schema.names,
                map(table.get_batch, range(table.num_record_batches)),
            )
        else:
            stream.seek(0)
            batches = pa.ipc.open_stream(stream)
            names = batches.schema.names
        # Unread columns stay in each record as None, so that an error can list every column.
        unread = dict.fromkeys(names)
        number = 0
        for batch in batches:
            wanted = batch.select([name for name in batch.schema.names if _is_wanted(name, fields)])
            for start in range(0, batch.num_rows, 256):
                for record in wanted.slice(start, 256).to_pylist():
                    number += 1
                    yield number, unread | record
