"""Small files that stand for huge records, and files that cannot be read."""

import gzip
import json
import re
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from heldout.data.config import Source
from heldout.data.errors import DataError
from heldout.data.reading import columnar, limits, lines, readers
from heldout.data.reading.files import DataFile
from tests.data.helpers import read, texts_of
from tests.fuzz.harness import run_cases

# name -> (how the file begins, what is then repeated for 4 GB, options, the refusal)
BOMBS = {
    "one-line.csv": ('text\n"', "x", {}, ":2: .* 128,000,000 characters"),
    "long-lines.csv": ('id,text\n1,a\n2,"', "x" * 1023 + "\n", {}, ":3: .* 128,000,000 characters"),
    "short-lines.tsv": ('text\n"', "x\n", {}, ":2: .* 128,000,000 characters"),
    "many-cells.csv": ("text\n", "ab," * 1000 + '"\n",', {}, ":2: .* 10,000,000 delimiters"),
    "line.jsonl": ('{"text": "', "x", {}, ":1: .* 128,000,000 characters"),
    "array.json": ('[\n{"text": "', "x", {}, ":2: .* 128,000,000 characters"),
    "whole.txt": ("", "x", {}, ":1: .* 32,000,000 characters"),
    "paragraph.txt": ("", "a b c\n", {"documents": "paragraph"}, ":1: .* 32,000,000 characters"),
}


def refusal_under_the_cap(path, **options):
    (outcome,) = run_cases("bomb", lambda *_: read(path, **options), range(1), path.parent, 300)
    assert outcome.kind == "refusal", outcome.detail
    return outcome.detail


@pytest.mark.slow
@pytest.mark.parametrize("name", BOMBS)
def test_a_four_gigabyte_record_is_refused_in_two_of_memory(tmp_path, name):
    start, unit, options, message = BOMBS[name]
    member = gzip.compress((unit * (2**22 // len(unit))).encode())
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(start.encode()) + member * 1024)
    assert re.search(f"{name}.gz{message}", refusal_under_the_cap(path, **options))


def test_values_are_counted_in_each_record_and_not_inside_its_texts(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_VALUES", 8)
    text = '[1, 2], {"a": \\" ' * 9
    fits = {"text": text, "ids": [1, 2, 3]}  # the record, two keys, two values and three entries
    path = tmp_path / "a.json"
    for spell in (json.dumps, lambda records: "\n".join(map(json.dumps, records))):
        path.write_text(spell([fits] * 3))
        assert texts_of(read(path)) == [text] * 3
        path.write_text(spell([fits, fits | {"ids": [1, 2, 3, 4]}]))
        with pytest.raises(DataError, match="over the limit of 8 values"):
            read(path)
    path.write_text(json.dumps({"meta": json.dumps([0] * 9)}))
    with pytest.raises(DataError, match=":1: a record is over the limit of 8 values"):
        read(path, text_field="meta.0")


@pytest.mark.parametrize("block", [1, 5, 1000])
def test_a_cell_of_many_lines_is_whole_and_later_rows_keep_their_lines(
    tmp_path, monkeypatch, block
):
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", block)
    cell = "a,b\n" * 30 + 'say "c"\n\nd'
    quoted = cell.replace('"', '""')
    (path := tmp_path / "a.csv").write_text(f'id,text\n1,"{quoted}"\n2,"{quoted}"\n\n3,e')
    corpus = read(path)
    assert texts_of(corpus) == [cell, cell, "e"]
    assert corpus.origins([0, 1, 2])[1] == [2, 35, 69]


def test_a_second_array_is_refused_however_far_it_is_from_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_CHUNK", 8)
    (path := tmp_path / "a.json").write_text('["a"]' + "\n" * 100 + '["b"]')
    with pytest.raises(DataError, match="more follows the JSON array"):
        read(path)


def write_columns(path, **columns):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_huge_row_among_small_ones_is_refused_with_its_number(tmp_path, monkeypatch, name):
    monkeypatch.setattr(columnar, "_BYTES_AT_ONCE", 256)
    monkeypatch.setattr(columnar, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(columnar, "MAX_RECORD_VALUES", 50)
    texts = [f"{n:>100}" for n in range(300)]
    assert texts_of(read(write_columns(tmp_path / name, text=texts))) == texts
    long = pa.array([*texts, "x" * 1001, "y"])
    for column in (long, long.dictionary_encode()):
        with pytest.raises(DataError, match=":301: a record is over the limit of 1,000 bytes"):
            read(write_columns(tmp_path / name, text=column))
    nested = [{"body": "a", "ids": [0] * (60 if n == 6 else 1)} for n in range(300)]
    with pytest.raises(DataError, match=":7: a record is over the limit of 50 values"):
        read(write_columns(tmp_path / name, doc=nested), text_field="doc.body")


def test_a_list_that_takes_no_bytes_is_refused_before_it_is_expanded(tmp_path):
    column = pa.ListArray.from_arrays(
        [0, 2 * 10**9], pa.Array.from_buffers(pa.null(), 2 * 10**9, [None])
    )
    path = write_columns(tmp_path / "a.arrow", text=column)
    assert ":1: a record is over the limit of 10,000,000 values" in refusal_under_the_cap(path)


def test_an_arrow_file_with_a_wild_offset_is_refused(tmp_path):
    path = write_columns(tmp_path / "a.arrow", text=["abc", "defg", "hi"])
    offsets, wild = struct.pack("<4i", 0, 3, 7, 9), struct.pack("<4i", 0, 3, 2**30, 9)
    path.write_bytes(path.read_bytes().replace(offsets, wild))
    assert "a.arrow: cannot be read as arrow" in refusal_under_the_cap(path)


@pytest.mark.slow
def test_no_flipped_bit_in_a_parquet_footer_ends_the_process(tmp_path):
    whole = write_columns(tmp_path / "a.parquet", text=["a", None]).read_bytes()
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    places = [(at, bit) for at in range(footer, footer + 150) for bit in (1, 2)]

    def case(rng, folder):
        at, bit = places.pop()
        (path := folder / "a.parquet").write_bytes(
            whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :]
        )
        list(readers.read_records(DataFile(path, "parquet", None), Source(path="a"), ["text"]))

    outcomes = run_cases("footer", case, range(len(places)), tmp_path)
    assert {outcome.kind for outcome in outcomes} == {"result", "refusal"}


def test_a_parquet_page_that_fails_its_checksum_is_refused(tmp_path):
    path, plain = tmp_path / "a.parquet", {"compression": "none", "write_statistics": False}
    pq.write_table(pa.table({"text": ["high tide"]}), path, write_page_checksum=True, **plain)
    path.write_bytes(path.read_bytes().replace(b"high tide", b"high time"))
    with pytest.raises(DataError, match=r"a\.parquet: cannot be read as parquet .*checksum"):
        read(path)


@pytest.mark.parametrize(
    ("file_format", "compression"), [("json", None), ("csv", "xz"), ("parquet", "gzip")]
)
def test_a_file_that_has_vanished_is_named_with_the_cause(tmp_path, file_format, compression):
    file = DataFile(tmp_path / "gone", file_format, compression)
    with pytest.raises(DataError, match="gone: cannot be read: No such file or directory"):
        list(readers.read_records(file, Source(path="gone"), ["text"]))


def test_a_folder_that_links_to_itself_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("once")
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(DataError, match="again links to a folder that holds it"):
        read(tmp_path)


def test_a_path_in_no_users_home_matches_nothing():
    with pytest.raises(DataError, match='no file matches "~nobody-at-all/a"'):
        read("~nobody-at-all/a")
