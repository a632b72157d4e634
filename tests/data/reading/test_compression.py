import gzip
import json
import shutil
import subprocess

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from heldout.data.errors import DataError
from tests.data.helpers import read, texts_of

TEXTS = [f"naïve {k}" for k in range(300)]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
COMMANDS = {
    "gzip": ".gz",
    "gzip -9 --rsyncable": ".gz",
    "zstd": ".zst",
    "zstd --long=31": ".zst",
    "zstd --fast=5 --no-check": ".zst",
    "pzstd": ".zst",
    "zstd --format=gzip": ".gz",
    "zstd --format=xz": ".xz",
    "zstd --format=lzma": ".lzma",
    "zstd --format=lz4": ".lz4",
}


def compressed(command: str, content: bytes) -> bytes:
    """Through a pipe, so that the command cannot shrink its window to fit the content."""
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command} is not installed")
    done = subprocess.run([*command.split(), "-c"], input=content, capture_output=True)
    if done.returncode:
        pytest.skip(f"this build does not support {command}")
    return done.stdout


def save(path, content):
    path.write_bytes(content)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("command", "suffix"), COMMANDS.items())
def test_what_a_command_writes_is_read(tmp_path, command, suffix):
    path = save(tmp_path / f"a.jsonl{suffix}", compressed(command, JSONL))
    assert texts_of(read(path)) == TEXTS


@pytest.mark.slow
@pytest.mark.parametrize(("command", "suffix"), COMMANDS.items())
def test_concatenated_files_are_read_to_the_end(tmp_path, command, suffix):
    parts = [b"", JSONL[:1001], b"", JSONL[1001:], b""]
    content = b"".join(compressed(command, part) for part in parts)
    assert texts_of(read(save(tmp_path / f"a.jsonl{suffix}", content))) == TEXTS


@pytest.mark.parametrize(("command", "suffix"), COMMANDS.items())
@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: JSONL], ids=["cut", "raw"])
def test_a_damaged_file_is_refused_by_name(tmp_path, command, suffix, damage):
    path = save(tmp_path / f"a.jsonl{suffix}", damage(compressed(command, JSONL)))
    with pytest.raises(DataError, match=rf"a\.jsonl\{suffix}: cannot be read as"):
        read(path)


def test_a_shard_of_no_bytes_holds_no_documents(tmp_path):
    paths = [save(tmp_path / name, b"") for name in ("a.jsonl.gz", "b.jsonl.zst")]
    assert texts_of(read([*paths, save(tmp_path / "c.jsonl", JSONL)])) == TEXTS


def write_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["gzip", "zstd --long=31"])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", pq.write_table),
        ("file.arrow", pyarrow.feather.write_feather),
        ("stream.arrow", write_stream),
    ],
)
def test_a_compressed_columnar_file_is_read(tmp_path, command, name, write):
    write(pa.table({"text": TEXTS}), tmp_path / name)
    content = compressed(command, (tmp_path / name).read_bytes())
    assert texts_of(read(save(tmp_path / (name + COMMANDS[command]), content))) == TEXTS


def test_a_parquet_file_named_for_the_compression_of_its_pages_is_read(tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "a.parquet.gzip", compression="gzip")
    assert texts_of(read(tmp_path / "a.parquet.gzip")) == TEXTS


def test_a_compressed_token_file_is_refused(tmp_path):
    with pytest.raises(DataError, match="read in place; decompress it"):
        read(save(tmp_path / "a.bin.gz", gzip.compress(b"a\0")), dtype="uint16")
