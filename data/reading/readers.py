"""Streams the records of a data file in bounded memory, each with its line or record number."""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TextIO

import pyarrow as pa

from ..config import Source
from ..errors import DataError, RecordError
from .columnar import read_columnar
from .files import DataFile
from .limits import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_CHARACTERS, check_json_size
from .lines import checked, numbered_lines, open_text, too_long
from .tables import read_table

Records = Iterator[tuple[int, Any]]

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_CHUNK = 1 << 20
_LONGEST_WORD = len("\\ud83d\\ude00")  # The parser reports a word that is cut off at its start.


def read_records(
    file: DataFile,
    source: Source,
    fields: Sequence[str],
    *,
    whole: bool = False,
    skip_titles: bool = True,
) -> Records:
    """Yields each record of a file, with its line or record number.

    `fields` names the fields that the caller may use. They decide which Parquet or Arrow columns
    are read, and help to detect the delimiter of a CSV or TSV file. With `whole`, every column is
    read, and Arrow's JSON and map values are decoded, so that a record is as it would be in JSON.
    Without `skip_titles`, a table's header is its first line.
    """
    try:
        if file.format in ("parquet", "arrow"):
            yield from read_columnar(file, fields, whole)
            return
        with open_text(file) as text:
            if file.format == "json":
                yield from _json(text)
            elif file.format == "text":
                yield from _text(text, source)
            else:
                usual = "\t" if file.format == "tsv" else ","
                yield from read_table(text, source, usual, fields, skip_titles)
    except RecordError as error:
        raise DataError(f"{file.path}:{error.line}: {error}") from None
    except MemoryError:  # A compressed page, batch or window is unpacked whole.
        raise DataError(
            f"{file.path}: there is not enough memory to unpack a part of it; a record may have "
            f"{MAX_RECORD_CHARACTERS:,} characters, so divide any larger, or write smaller batches"
        ) from None
    except (OSError, pa.ArrowException) as error:
        if code := getattr(error, "errno", None):
            raise DataError(f"{file.path}: cannot be read: {os.strerror(code)}") from None
        raise DataError(
            f"{file.path}: cannot be read as {file.compression or file.format} ({error!s:.300}); "
            "check that the file is whole and is what its name says"
        ) from None


def _text(text: TextIO, source: Source) -> Records:
    if source.documents == "line":
        yield from (
            (n, line.removesuffix("\n")) for n, line in numbered_lines(text) if line.strip()
        )
        return
    if source.documents != "paragraph" and source.separator is None:
        yield 1, checked(text.read(MAX_DOCUMENT_CHARACTERS + 1), 1)
        return
    separator = (source.separator or "").strip()
    held = io.StringIO()  # A list would take fifty bytes for each line, however short.
    first = size = 0
    for number, line in chain(numbered_lines(text), [(0, separator)]):
        if line.strip() == separator:
            if size:
                yield first, held.getvalue().rstrip("\n")
                held, size = io.StringIO(), 0
        elif size or line.strip():
            first = first if size else number
            size += held.write(line)
            if size > MAX_RECORD_CHARACTERS:
                raise too_long(first)
            if size - 1 > MAX_DOCUMENT_CHARACTERS and line != "\n":  # The last newlines are cut.
                raise RecordError(
                    f"a document is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; "
                    "divide it, or set documents: line",
                    first,
                )


def _json(text: TextIO) -> Records:
    """Reads JSON Lines or a JSON array. The content decides which, as extensions are unreliable."""
    number = 1
    while (start := text.read(1)).isspace():
        number += start == "\n"
    if start == "[":
        yield from _json_values(text, "", number, in_array=True)
        return
    lines = numbered_lines(text, number)
    first = checked(start, number) + next(lines, (number, ""))[1]
    if first.strip() == "{":  # indented objects, one after another
        yield from _json_values(text, first, number, in_array=False)
        return
    for at, line in chain([(number, first)], lines):
        # Concatenating files leaves each file's byte-order mark at the start of a line.
        if line := line.lstrip("\ufeff").rstrip():
            check_json_size(line, line=at)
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
            if any(map(str.strip, chain([held[at + 1 :]], iter(lambda: text.read(_CHUNK), "")))):
                raise RecordError(
                    "more follows the JSON array; write one array, or one object to a line", line
                )
            return
        check_json_size(held, at, line)
        try:
            value, end = decoder.raw_decode(held, at)
        except (ValueError, RecursionError) as error:
            # The value may just be incomplete. Doubling the buffer keeps retries to linear time.
            where = line + held.count("\n", at, getattr(error, "pos", at))
            if ended or len(held) - at > MAX_RECORD_CHARACTERS:
                is_near_end = getattr(error, "pos", at) > len(held) - _LONGEST_WORD
                is_cut = not ended and (is_near_end or str(error).startswith("Unterminated"))
                raise (too_long(line) if is_cut else _bad_json(error, where)) from None
            size = len(held) - at
            more = text.read(min(max(_CHUNK, size), MAX_RECORD_CHARACTERS + 1 - size))
            held, at, ended = checked(held[at:] + more, line), 0, not more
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
