"""Data files of every format, written in odd ways. A whole file must give exactly its texts.

A damaged file may be refused. If it is read, it must give what the standard library or pyarrow
reads from it, or the original texts where a checksum covers them.
"""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pyzstd

from heldout.data.errors import DataError
from tests.data.helpers import read, texts_of
from tests.fuzz.mutations import mutate_bytes, mutate_json

QUICK_CASES = 300

PIECES = [
    *"ab,;|\t\"'\\ \n{}[]:#",
    "é",
    "日本",
    "😀",
    "\u2028",
    "\x85",
    "\x0c",
    "\x1b",
    "007",
    "NA",
]
COMPRESSORS = {
    ".gz": lambda data: gzip.compress(data, mtime=0),
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: pyzstd.compress(data, {pyzstd.CParameter.checksumFlag: 1}),
}


def case(rng, folder):
    write, oracle = rng.choice(FORMATS)
    texts = [some_text(rng) for _ in range(rng.choice([1, 2, 5, 5, 30, 300]))]
    suffix, data, texts, options = write(rng, texts)
    damage = rng.choice([None, None, "content", "content", "content", "compressed"])
    if damage == "content":
        data = content = damaged(rng, suffix, data)
    if damage == "compressed" or rng.random() < 0.2:
        compression = rng.choice(list(COMPRESSORS))
        suffix, data = suffix + compression, COMPRESSORS[compression](data)
    if damage == "compressed":
        data = mutate_bytes(rng, data)
    path = folder / f"data{suffix}"
    path.write_bytes(data)

    try:
        found = texts_of(read(path, **options))
    except DataError as error:
        assert damage, f"a whole file was refused: {error}"
        assert path.name in str(error), f"the file is not named: {error}"
        raise
    expected = oracle(content, options) if damage == "content" else texts
    if expected is not None:
        assert found == [text for text in expected if text]


def some_text(rng):
    pieces = rng.choices(PIECES, k=rng.randrange(12))
    pieces.insert(rng.randint(0, len(pieces)), "x" * rng.choice([1] * 200 + [70_000]))
    return "".join(pieces)


def damaged(rng, suffix, data):
    if suffix == ".jsonl" and rng.random() < 0.5:
        records = [json.loads(line) for line in lines_of(data) if line.strip()]
        at = rng.randrange(len(records))
        records[at] = mutate_json(rng, records[at])
        return "\n".join(map(json.dumps, records)).encode()
    return mutate_bytes(rng, data)


def saved(rng, text):
    """As an editor on some system would save it."""
    return (rng.choice(["", "\ufeff"]) + text.replace("\n", rng.choice(["\n", "\r\n"]))).encode()


def decoded(data):
    return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def lines_of(data):
    return decoded(data).split("\n")


def records_of(rng, texts):
    records = [{"id": k, "text": text, "meta": {"tags": [text]}} for k, text in enumerate(texts)]
    keys = rng.sample(list(records[0]), 3)
    return [{key: record[key] for key in keys} for record in records]


def text_in(record):
    if not isinstance(record, dict):
        return record
    (text,) = [v for k, v in record.items() if k.strip().lower() == "text"]
    return text


def write_jsonl(rng, texts):
    lines = [json.dumps(r, ensure_ascii=rng.random() < 0.5) for r in records_of(rng, texts)]
    text = "".join(line + rng.choice(["\n", "\n", " \n\n"]) for line in lines)
    return ".jsonl", saved(rng, rng.choice([text, text.rstrip(), "\n" + text])), texts, {}


def read_jsonl(data, options):
    if decoded(data).lstrip().startswith(("[", "{\n")):  # no longer JSON Lines
        return None
    lines = (line.lstrip("\ufeff").strip() for line in lines_of(data))
    return [text_in(json.loads(line)) for line in lines if line]


def write_json(rng, texts):
    values = rng.choice([texts, records_of(rng, texts)])
    text = json.dumps(values, indent=rng.choice([None, 0, 2]), ensure_ascii=rng.random() < 0.5)
    return ".json", saved(rng, text), texts, {}


def read_json(data, options):
    try:
        values = json.loads(decoded(data))
    except ValueError:  # The reader forgives a comma too many or too few between records.
        return None
    return list(map(text_in, values if isinstance(values, list) else [values]))


def write_table(rng, texts):
    delimiter, text = rng.choice(",;|\t"), io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    columns = rng.sample(["id", "text"], 2)
    writer = csv.DictWriter(
        text, columns, delimiter=delimiter, quoting=quoting, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({"id": k, "text": each} for k, each in enumerate(texts))
    title = rng.choice(["", "", "# exported today\n", f"sep={delimiter}\n", "\n"])
    options = {"quoted": True} | rng.choice([{}, {"delimiter": delimiter}])
    suffix = ".tsv" if delimiter == "\t" else ".csv"
    return suffix, saved(rng, title + text.getvalue()), texts, options


def read_table(data, options):
    """Has no answer if the damage is at the header, where the reader has to guess."""
    lines = lines_of(data)
    at = int(lines[0] in ("# exported today", "", *(f"sep={d}" for d in ",;|\t")))
    for delimiter in ",;|\t":
        is_header = sorted(lines[at].replace('"', "").split(delimiter)) == ["id", "text"]
        if is_header and lines[at].count('"') in (0, 4):
            rows = csv.DictReader(io.StringIO("\n".join(lines[at:])), delimiter=delimiter)
            return [row["text"] for row in rows if None not in row.values()]
    return None


def write_text(rng, texts):
    options = rng.choice(
        [{}, {"documents": "line"}, {"documents": "paragraph"}, {"separator": "="}]
    )
    if not options:
        return ".txt", saved(rng, "".join(texts)), ["".join(texts)], options
    inner = "" if options == {"documents": "line"} else "\n"
    texts = [inner.join(line for line in text.split("\n") if line.strip()) for text in texts]
    between = "\n=\n" if "separator" in options else inner + "\n"
    return ".txt", saved(rng, between.join(texts) + rng.choice(["", between])), texts, options


def read_text(data, options):
    if not options:
        return [decoded(data)]
    if options == {"documents": "line"}:
        return [line for line in lines_of(data) if line.strip()]
    documents = [[]]
    for line in lines_of(data):
        if line.strip() == options.get("separator", ""):
            documents.append([])
        elif documents[-1] or line.strip():
            documents[-1].append(line)
    return ["\n".join(lines).rstrip("\n") for lines in documents]


def arrow_table(rng, texts):
    table = pa.Table.from_pylist(records_of(rng, texts))
    column = table["text"].cast(rng.choice([pa.string(), pa.large_string(), pa.binary()]))
    column = rng.choice([column, column.dictionary_encode()])
    return table.set_column(table.column_names.index("text"), "text", column)


def texts_in(table):
    texts = map(text_in, table.select([n for n in table.column_names if is_text(n)]).to_pylist())
    return [text.decode() if isinstance(text, bytes) else text for text in texts]


def is_text(name):
    return name.strip().lower() == "text"


def write_parquet(rng, texts):
    pq.write_table(
        arrow_table(rng, texts),
        file := io.BytesIO(),
        row_group_size=rng.choice([2, 1000]),
        compression=rng.choice(["none", "snappy", "zstd"]),
        use_dictionary=rng.random() < 0.5,
        write_page_checksum=rng.random() < 0.5,
    )
    return ".parquet", file.getvalue(), texts, {}


def read_parquet(data, options):
    file = pq.ParquetFile(io.BytesIO(data), page_checksum_verification=True)
    return texts_in(file.read(list(filter(is_text, file.schema_arrow.names))))


def write_arrow(rng, texts):
    table, file = arrow_table(rng, texts), io.BytesIO()
    settings = pa.ipc.IpcWriteOptions(compression=rng.choice([None, "lz4", "zstd"]))
    start = rng.choice([pa.ipc.new_file, pa.ipc.new_stream])
    with start(file, table.schema, options=settings) as writer:
        writer.write_table(table, max_chunksize=rng.choice([2, 1000]))
    return ".arrow", file.getvalue(), texts, {}


def read_arrow(data, options):
    start = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
    return texts_in(start(data).read_all())


FORMATS = [
    (write_jsonl, read_jsonl),
    (write_json, read_json),
    (write_table, read_table),
    (write_text, read_text),
    (write_parquet, read_parquet),
    (write_arrow, read_arrow),
]
