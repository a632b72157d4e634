"""Streams the records of a data file in bounded memory, each with its line or record number."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TextIO

import pyarrow as pa

from ..config import Source
from ..errors import DataError, RecordError
from .arrow_values import decoder
from .compression import open_seekable
from .files import DataFile
from .headers import is_wanted
from .limits import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_CHARACTERS
from .lines import checked, numbered_lines, open_text, too_long
from .tables import read_table

Records = Iterator[tuple[int, Any]]

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_CHUNK = 1 << 20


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
            yield from _columnar(file, fields, whole)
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
    except (OSError, pa.ArrowException) as error:
        raise DataError(
            f"{file.path}: cannot be read as {file.compression or file.format} ({error}); "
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
    held: list[str] = []
    first = size = 0
    for number, line in chain(numbered_lines(text), [(0, separator)]):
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
    lines = numbered_lines(text, number)
    first = checked(start, number) + next(lines, (number, ""))[1]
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
                raise (_bad_json(error, where) if complete else too_long(line)) from None
            more = text.read(max(_CHUNK, len(held) - at))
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


def _columnar(file: DataFile, fields: Sequence[str], whole: bool) -> Records:
    import pyarrow.parquet as pq

    def chosen(names: list[str]) -> list[str]:
        return [name for name in names if whole or is_wanted(name, fields)]

    with open_seekable(file.path, file.compression) as stream:
        if file.format == "parquet":
            table = pq.ParquetFile(stream, buffer_size=_CHUNK, pre_buffer=False)
            names = table.schema_arrow.names
            batches = table.iter_batches(256, columns=chosen(names))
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
            wanted = batch.select(chosen(batch.schema.names))
            decode = decoder(pa.struct(wanted.schema)) if whole else None
            for start in range(0, batch.num_rows, 256):
                for record in wanted.slice(start, 256).to_pylist():
                    number += 1
                    yield number, unread | (decode(record) if decode else record)
