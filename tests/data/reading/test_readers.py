import gzip
import json
import re

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from heldout.data.errors import DataError
from heldout.data.reading import lines, readers
from heldout.data.tokens import tokenising
from tests.data.helpers import corpus_of, read, texts_of

TEXTS = ["007", "NA", 'a, b; "c"\nnaïve']
RECORDS = [{"id": k, "text": text} for k, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'id,text\n0,007\n1,NA\n2,"a, b; ""c""\nnaïve"\n'
SEMICOLONS = 'id;text\n0;007\n1;NA\n2;"a, b; ""c""\nnaïve"\n'


def windows(text):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode()


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def save(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


SAVED = {
    "clean.jsonl": JSONL,
    "windows.jsonl": windows(JSONL),
    "blank-lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n{", "\n\ufeff{"),
    "UPPER.JSONL": JSONL.replace('"text"', '"Text"').rstrip(),
    "lines.json.gz": gzip.compress(JSONL.encode(), mtime=0),
    "frames.jsonl.zst": zstd(JSONL[:30]) + zstd(JSONL[30:]),
    "array.json": json.dumps(RECORDS),
    "indented.json": windows(json.dumps(RECORDS, indent=2)),
    "array.jsonl": json.dumps(RECORDS),
    "strings.json": json.dumps(TEXTS),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "clean.csv": CSV,
    "excel.CSV": windows(SEMICOLONS.replace("text", " Text") + "\n;\n"),
    "typed.csv": re.sub(r"(?m)^(id|\d),", "\\1, ", CSV),
    "declared.csv": "sep=;\n" + SEMICOLONS,
    "one-column.csv": 'text\n007\n\nNA\n"a, b; ""c""\nnaïve"\n',
    "clean.tsv": re.sub(r"(?m)^(id|\d),", "\\1\t", CSV),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_tokens(tmp_path, name):
    corpus = read(save(tmp_path / name, SAVED[name]))
    assert texts_of(corpus) == TEXTS
    assert corpus.fingerprint == corpus_of(tmp_path, TEXTS).fingerprint


def write_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", pq.write_table),
        ("file.arrow", pyarrow.feather.write_feather),
        ("stream.arrow", write_stream),
    ],
)
def test_columnar_files_give_nested_fields_and_list_their_columns(tmp_path, name, write):
    rows = [{"id": 1, "Doc": {"body": text}} for text in TEXTS] + [{"id": 2, "Doc": None}]
    write(pa.Table.from_pylist(rows), tmp_path / name)
    assert texts_of(read(tmp_path / name, text_field="doc.body")) == TEXTS
    with pytest.raises(DataError, match=r':1: no field "text" \(found: "id", "Doc"\)'):
        read(tmp_path / name)


def test_an_array_is_streamed_with_each_records_line(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_CHUNK", 7)
    corpus = read(save(tmp_path / "a.json", json.dumps(RECORDS, indent=1)))
    assert texts_of(corpus) == TEXTS
    assert corpus.origins([0, 1, 2])[1] == [2, 6, 10]


@pytest.mark.parametrize(
    ("options", "texts", "lines"),
    [
        ({}, ["a\nb\n\n--\nc\n"], [1]),
        ({"documents": "line"}, ["a", "b", "--", "c"], [1, 2, 4, 5]),
        ({"documents": "paragraph"}, ["a\nb", "--\nc"], [1, 4]),
        ({"separator": "--"}, ["a\nb", "c"], [1, 5]),
    ],
)
def test_a_text_file_divides_as_asked(tmp_path, options, texts, lines):
    corpus = read(save(tmp_path / "a.txt", windows("a\nb\n\n--\nc\n")), **options)
    assert texts_of(corpus) == texts
    assert corpus.origins(range(len(corpus)))[1] == lines


BROKEN = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n', ":3: not valid JSON"),
    ("a.jsonl", '{"body": "a", "meta": {"url": 1}}', r':1: no field "text" .*"body", "meta.url"'),
    ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', ':2: no field "text"'),
    ("a.jsonl", '{"text": "a"}\n{"text": 7}', ':2: field "text" holds int'),
    ("a.jsonl", '{"text": "a"}\n[1]', ":2: expected an object"),
    ("a.jsonl", '{"text": "\\ud83d"}', ":1: .*lone surrogate"),
    ("a.jsonl", '{"text": "a", "messages": []}', ':1: has both "text" and "messages"'),
    ("a.jsonl", '{"text": ' + "[" * 100_000, ":1: .*nested too deeply"),
    ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), ":2: not UTF-8"),
    ("a.jsonl", JSONL.encode("utf-16"), ":1: not UTF-8"),
    ("a.txt", "a\nb\né".encode("cp1252"), ":3: not UTF-8"),
    ("a.txt", "abc".encode("utf-16-le"), ":1: not UTF-8"),
    ("a.json", '[\n{"text": "a"},\n', ":3: the JSON array is not closed"),
    ("a.json", '[\n{"text": "a"},\n{"text":\n b}]', ":4: not valid JSON"),
    ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', ":1: more follows"),
    ("a.jsonl.zst", zstd(JSONL)[:-5], ": cannot be read as zstd"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], ": cannot be read as gzip"),
    ("a.parquet", "not parquet at all", ": cannot be read as parquet"),
    ("a.csv", "id,text\n1,a\n2,b, c\n", ":3: 3 cells, but the header has 2"),
    ("a.csv", "text,text\na,b\n", ":1: two columns"),
    ("a.csv", "id,text\n1,a\nid,text\n", ":3: the header is repeated"),
    ("a.csv", "id;body\n1;a\n", r':1: no column "text" \(found: "id", "body"\)'),
    ("a.tsv", 'id\ttext\n1\t"a\n2\tb\n', ":2: unbalanced quotes"),
    ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', ":2: a quote joins 2 lines"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_refused_with_its_line_and_cause(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=f"^set: .*{re.escape(name)}{cause}"):
        read(save(tmp_path / name, content))


def test_a_leading_space_in_a_cell_is_text(tmp_path):
    assert texts_of(read(save(tmp_path / "a.csv", "id,text\n1,  indented\n"))) == ["  indented"]


def test_quotes_can_be_ordinary_text(tmp_path):
    path = save(tmp_path / "a.tsv", 'id\ttext\n1\t"a\n2\tb"\n')
    assert texts_of(read(path, quoted=False)) == ['"a', 'b"']
    assert texts_of(read(path, quoted=True)) == ["a\n2\tb"]


def test_a_cell_may_exceed_the_csv_modules_own_limit(tmp_path):
    assert read(save(tmp_path / "a.csv", "text\n" + "x" * 200_000)).targets.tolist() == [200_001]


def test_oversized_documents_and_records_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "MAX_DOCUMENT_CHARACTERS", 10)
    monkeypatch.setattr(lines, "MAX_RECORD_CHARACTERS", 40)
    with pytest.raises(DataError, match="over the limit of 10 characters; set documents"):
        read(save(tmp_path / "a.txt", "x" * 11))
    with pytest.raises(DataError, match=":2: a record is over the limit of 40"):
        corpus_of(tmp_path, ["x", "x" * 50])
