import csv
import json
from base64 import b64encode

import pytest

from heldout.data.errors import DataError
from heldout.data.rows.batch import Batch
from heldout.data.rows.packing import ValidationRows
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import TEMPLATE, chat, corpus_of, read, rendered, say
from tests.images import write_image, write_processor

pytestmark = pytest.mark.slow

BARE = {"type": "image"}
NAMES = ["a.png", "b.png"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_processor(folder, "qwen3_5")
    return load_tokenizer(str(folder))


@pytest.fixture
def files(tmp_path):
    return [write_image(tmp_path / name, seed).read_bytes() for seed, name in enumerate(NAMES)]


def parts(first, second):
    content = [first, {"type": "text", "text": "or"}, second]
    return {"messages": [say("user", content), say("assistant", [{"type": "text", "text": "No"}])]}


def expected(folder, tokenizer):
    return corpus_of(folder, [parts(*({"type": "image", "path": n} for n in NAMES))], tokenizer)


def assert_same(corpus, other):
    ours, theirs = (Batch.stack(list(ValidationRows(c, 99)), 99).further() for c in (corpus, other))
    assert corpus.fingerprint == other.fingerprint
    assert corpus.index["key"].tolist() == other.index["key"].tolist()
    assert ours["pixel_values"].equal(theirs["pixel_values"])


def test_every_form_in_json_gives_the_same_conversation(tmp_path, tokenizer, files, caplog):
    encoded = [b64encode(content).decode() for content in files]
    turns = [{"from": "human", "value": "<image>or<image>"}, {"from": "gpt", "value": "No"}]
    forms = [
        parts({"type": "image", "image": "a.png"}, {"type": "image", "url": "./b.png"}),
        parts({"image": str(tmp_path / "a.png")}, BARE | {"url": (tmp_path / "b.png").as_uri()}),
        parts(
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded[0]}"}},
            {"type": "image_url", "image_url": "b.png"},
        ),
        parts(BARE | {"source": {"type": "base64", "data": encoded[0]}}, BARE) | {"image": "b.png"},
        parts(BARE, BARE) | {"images": NAMES},
        {"messages": json.dumps(parts(BARE, BARE)["messages"]), "images": NAMES},
        {"conversations": turns, "image": NAMES},
        {"prompt": "<image>or<image>", "completion": "No", "Images": [{"path": n} for n in NAMES]},
    ]
    for form in forms:
        assert_same(corpus_of(tmp_path, [form], tokenizer), expected(tmp_path, tokenizer))
    assert not caplog.records


@pytest.mark.parametrize("name", ["set.parquet", "saved", "set.csv"])
def test_tables_hold_bytes_structs_or_paths(tmp_path, tokenizer, files, name, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)  # where `datasets` looks for the images as it writes

    images = [{"bytes": files[0], "path": "gone.png"}, {"bytes": None, "path": "b.png"}]
    if name == "set.csv":
        with (tmp_path / name).open("w", newline="") as file:
            row = ["<image>or<image>", "No", json.dumps(NAMES)]
            csv.writer(file).writerows([["prompt", "completion", "images"], row])
    elif name == "saved":
        datasets.Dataset.from_list([parts(BARE, BARE) | {"images": files}]).save_to_disk(
            tmp_path / name
        )
    else:
        table = datasets.Dataset.from_list([parts(BARE, BARE) | {"images": images}])
        table.cast_column("images", datasets.List(datasets.Image())).to_parquet(tmp_path / name)
    assert_same(read(tmp_path / name, tokenizer), expected(tmp_path, tokenizer))


@pytest.mark.usefixtures("files")
def test_images_with_no_place_come_before_the_first_question(tmp_path, tokenizer):
    records = [chat("a", "b") | {"image": None}, chat("Q", "b", "R", "c") | {"image": "a.png"}]
    corpus = corpus_of(tmp_path, records, tokenizer)
    assert corpus.image_counts(corpus.index["start"]).tolist() == [0, 1]
    assert "<|image_pad|><|vision_end|>Q<|im_end|>" in rendered(corpus, 1)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            parts(BARE, BARE) | {"images": NAMES[:1]},
            r'places for 2 image\(s\), but "images" holds 1',
        ),
        (chat("<image>", "b") | {"image": NAMES}, r'places for 1 image\(s\), but "image" holds 2'),
        (chat("<image>", "b"), "holds 0; .* set special_tokens: false"),
        (chat("a", "b") | {"image": "https://example.invalid/a.png"}, "is not fetched; download"),
        (chat("a", "b") | {"image": "data:image/png;base64,A"}, "not valid base64"),
        (chat("a", "b") | {"images": ["a.png", None]}, "an image in the record's list is null"),
        (chat("a", "b") | {"images": [{"bytes": None, "path": None}]}, "list is null"),
        (chat([BARE | {"path": "a.png"}], "b") | {"image": "b.png"}, "give different images"),
        (chat("a", "b") | {"image": 7}, "an image is int '7'; expected a path"),
        (chat("a", "b") | {"image": "."}, "it is not a file"),
        (chat("a", [BARE]) | {"image": "a.png"}, "a reply holds an image"),
        (chat("a\ufdd4", "b"), "the noncharacter U.FDD4"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, tokenizer, record, message):
    with pytest.raises(DataError, match=f"set.jsonl:2: .*{message}"):
        corpus_of(tmp_path, [chat("a", "b") | {"image": "a.png"}, record], tokenizer)


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        ({"text": "A cat.", "image": "a.png"}, "the text is read without its image"),
        (chat("<image>", "b") | {"img": "a.png"}, 'the field "img" is not read'),
    ],
)
def test_an_image_that_is_not_read_is_warned_of(tmp_path, tokenizer, caplog, record, warning):
    assert not corpus_of(tmp_path, [record], tokenizer).has_images and warning in caplog.text


@pytest.mark.usefixtures("files")
def test_a_model_with_no_processor_still_warns_that_images_are_dropped(tmp_path, caplog):
    corpus = corpus_of(tmp_path, [parts(BARE, BARE) | {"images": NAMES}], chat_template=TEMPLATE)
    assert not corpus.has_images and 'a content part of type "image" is dropped' in caplog.text
