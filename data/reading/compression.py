"""Opens a file's content, decompressing it if its name says that it is compressed."""

import lzma
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyzstd

from ..errors import DataError

COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    # `zstd --format` writes these too.
    ".xz": "xz",
    ".lzma": "xz",
    ".lz4": "lz4",
}
_CHUNK_BYTES = 1 << 20
_WINDOW = pyzstd.DParameter.windowLogMax


@contextmanager
def open_stream(path: Path, compression: str | None) -> Iterator[Any]:
    """Opens the content as a binary stream. Reading a damaged file raises `OSError`."""
    try:
        with _decompressing(path, compression) as stream:
            yield stream
    except (EOFError, lzma.LZMAError, pyzstd.ZstdError) as error:
        raise OSError(error) from None


@contextmanager
def open_seekable(path: Path, compression: str | None) -> Iterator[pa.NativeFile]:
    """Opens the content for random access, through a temporary copy if it is compressed."""
    with pa.OSFile(os.fsencode(path)) as file:
        # pandas names a Parquet file `.parquet.gzip` when only the pages inside are compressed.
        if not compression or file.read(4) == b"PAR1":
            yield file
            return
    with open_stream(path, compression) as stream, tempfile.TemporaryFile() as copy:
        while chunk := stream.read(_CHUNK_BYTES):
            try:
                copy.write(chunk)
                copy.flush()
            except OSError as error:
                raise DataError(
                    f"{path}: cannot unpack it into {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with room, or decompress the file"
                ) from None
        yield pa.PythonFile(copy, "r")


def _decompressing(path: Path, compression: str | None) -> Any:
    # Arrow's decoder refuses the large windows of `zstd --long`, and pyzstd a file of no bytes.
    if compression == "zstd" and path.stat().st_size:
        return pyzstd.ZstdFile(path, level_or_option={_WINDOW: _WINDOW.bounds()[1]})
    if compression == "xz":
        return lzma.LZMAFile(path)
    return pa.input_stream(pa.OSFile(os.fsencode(path)), compression=compression)
