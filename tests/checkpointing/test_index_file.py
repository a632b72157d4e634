import json
from dataclasses import asdict
from pathlib import Path

import pytest

from heldout.checkpointing.index_file import dump_index, parse_index

RELEASED = sorted((Path(__file__).parents[1] / "fixtures").rglob("tensors.json"))
CHUNK = {"rank": 0, "offsets": [0], "sizes": [2]}
ENTRY = {"shape": [2], "dtype": "F32", "chunks": [CHUNK]}
EMPTY = {"shape": [0], "dtype": "I8", "chunks": []}
TEXT = json.dumps({"a": ENTRY, "b": EMPTY, "c": ENTRY}, separators=(",", ":")).encode()


def plain(index):
    return json.loads(json.dumps({key: asdict(entry) for key, entry in index.items()}))


def test_released_indexes_are_read_whole_and_written_again_byte_for_byte():
    assert RELEASED
    for text in map(Path.read_bytes, RELEASED):
        index = parse_index(text)
        assert plain(index) == json.loads(text)
        assert dump_index(index) == text


@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {}, {"indent": 2}])
def test_equal_entries_are_parsed_once_however_the_text_is_spaced(style):
    index = parse_index(json.dumps(json.loads(TEXT), **style).encode())
    assert index["a"] is index["c"]


@pytest.mark.parametrize("key", ["", "é", "a\\", 'a"b', 'a":{},"b', "{[,]}", "\n"])
def test_any_key_is_read_and_written_as_json_does(key):
    fields = {"a": ENTRY, key: EMPTY, "c": ENTRY}
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    assert plain(parse_index(text)) == fields
    assert dump_index(parse_index(text)) == text


def test_a_text_with_one_byte_changed_is_refused_or_read_as_json_reads_it():
    for at in range(len(TEXT) + 1):
        for new in [b"", *(bytes([byte]) for byte in b'{}[],:"\\ \f1')]:
            for text in (TEXT[:at] + new + TEXT[at + 1 :], TEXT[:at] + new + TEXT[at:]):
                try:
                    index = parse_index(text)
                except ValueError:
                    continue
                assert plain(index) == json.loads(text), text


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(b"", id="nothing"),
        pytest.param(b"}", id="only an end"),
        pytest.param(TEXT[:-1], id="no end"),
        pytest.param(TEXT + TEXT, id="twice"),
        pytest.param(b'{"a":' * 100_000, id="deep"),
        pytest.param(TEXT.replace(b"[0]", b"[0,0]", 1), id="too many offsets"),
        pytest.param(TEXT.replace(b'"rank":0', b'"rank":null', 1), id="no rank"),
    ],
)
def test_a_malformed_index_is_refused(text):
    with pytest.raises(ValueError):
        parse_index(text)
