"""Reads the rows of a Parquet or Arrow file as records.

A few bytes of these formats can stand for gigabytes, so rows are measured before they are expanded.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from ..errors import RecordError
from .arrow_values import decoder
from .compression import open_seekable
from .files import DataFile
from .headers import is_wanted
from .limits import MAX_RECORD_BYTES, MAX_RECORD_VALUES, too_large

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 26
_BUFFER_BYTES = 1 << 20
_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())

Chooser = Callable[[list[str]], list[str]]  # picks the columns to read


def read_columnar(file: DataFile, fields: Sequence[str], whole: bool) -> Iterator[tuple[int, Any]]:
    def chosen(names: list[str]) -> list[str]:
        return [name for name in names if whole or is_wanted(name, fields)]

    number = 1
    with open_seekable(file.path, file.compression) as stream:
        try:
            names, batches = (_parquet if file.format == "parquet" else _arrow)(stream, chosen)
            # Unread columns stay in each record as None, so that an error can list every column.
            unread = dict.fromkeys(names)
            for batch in batches:
                decode = decoder(pa.struct(batch.schema)) if whole else None
                for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                    for record in _records(batch.slice(start, _ROWS_AT_ONCE)):
                        yield number, unread | (decode(record) if decode else record)
                        number += 1
        except RecordError as error:
            raise RecordError(str(error), error.line or number) from None
        except (ValueError, OverflowError) as error:  # such as a date that Python cannot hold
            raise OSError(error) from None


def _parquet(stream: pa.NativeFile, chosen: Chooser) -> tuple[list[str], Iterator[pa.RecordBatch]]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(
        stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    names = table.schema_arrow.names
    wanted = chosen(names)

    def batches() -> Iterator[pa.RecordBatch]:
        number = 1
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            # Each column has a size too, but pyarrow aborts if it is asked for a damaged one's.
            mean_size = group.total_byte_size // max(group.num_rows, 1)
            if wanted == names and mean_size > MAX_RECORD_BYTES:
                raise too_large(MAX_RECORD_BYTES, "bytes", number)
            rows = min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // max(mean_size, 1))
            end = number + group.num_rows
            for batch in table.iter_batches(max(rows, 1), [index], wanted):
                yield batch.select(chosen(batch.schema.names))
                number += batch.num_rows
            if number != end:
                raise OSError(f"row group {index} does not have the rows that it declares")

    return names, batches()


def _arrow(stream: pa.NativeFile, chosen: Chooser) -> tuple[list[str], Iterator[pa.RecordBatch]]:
    is_file = stream.read_at(6, 0) == b"ARROW1"
    stream.seek(0)
    table = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in map(table.get_batch, range(table.num_record_batches)) if is_file else table:
            wanted = batch.select(chosen(batch.schema.names))
            wanted.validate()
            for column in wanted.columns:  # Arrow trusts a file's offsets, and crashes on bad ones.
                column.validate(full=not pa.types.is_primitive(column.type))
            yield wanted

    return table.schema.names, batches()


def _records(rows: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    size, values = _measure(rows.columns)
    if len(rows) == 1 and size > MAX_RECORD_BYTES:
        raise too_large(MAX_RECORD_BYTES, "bytes")
    if len(rows) == 1 and values > MAX_RECORD_VALUES:
        raise too_large(MAX_RECORD_VALUES, "values")
    if len(rows) == 1 or (size <= _BYTES_AT_ONCE and values <= MAX_RECORD_VALUES):
        yield from rows.to_pylist()
    else:
        yield from _records(rows.slice(0, len(rows) // 2))
        yield from _records(rows.slice(len(rows) // 2))


def _measure(arrays: Sequence[pa.Array]) -> tuple[int, int]:
    """Returns the bytes of text or binary data in the arrays, and their number of values."""
    import pyarrow.compute as pc

    size = values = 0
    pending = list(arrays)
    while pending:
        array = pending.pop()
        if isinstance(array, pa.ExtensionArray):
            pending.append(array.storage)
        elif isinstance(array, pa.StructArray):
            pending += array.flatten()
        elif isinstance(array, pa.MapArray):
            start, stop = array.offsets[0].as_py(), array.offsets[-1].as_py()
            pending.append(array.values[start:stop])
        elif isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            pending.append(array.flatten())
        else:
            values += len(array)
            is_coded = isinstance(array, pa.DictionaryArray)
            if (stored := array.dictionary if is_coded else array).type in _STRINGS:
                lengths = pc.binary_length(stored)
                size += pc.sum(lengths.take(array.indices) if is_coded else lengths).as_py() or 0
    return size, values
