"""Whole runs on each kind of data."""

import numpy as np
import pytest

from tests.data.helpers import TEMPLATE, chat, write_jsonl
from tests.runs import BOS, EOS, changed, records, texts, tiny, train, write_texts

pytestmark = pytest.mark.slow


def test_a_blend_follows_its_weights_and_logs_each_source_alike_on_two_ranks(tmp_path):
    # 15 bytes are 16 pairs: each document fills one row.
    many = {"path": write_texts(tmp_path / "x.jsonl", ["x" * 15] * 12), "weight": 3}
    few = {"path": write_texts(tmp_path / "y.jsonl", ["y" * 15] * 2), "weight": 1}
    alone = tiny(tmp_path, data={"train": {"many": many, "few": few}}, validation=...)
    shared = changed(alone, run_dir=tmp_path / "shared")
    train(alone)
    train(shared, ranks=2)
    for step, (one, two) in enumerate(zip(records(alone), records(shared), strict=True), 1):
        many, few = one["sources"]["many"], one["sources"]["few"]
        assert (many["samples"], few["samples"]) == (6 * step, 2 * step)
        assert (many["epochs"], few["epochs"]) == (step / 2, step)
        assert one["loss"] == pytest.approx(0.75 * many["loss"] + 0.25 * few["loss"])
        assert abs(many["loss"] - few["loss"]) > 1e-3
        assert two["sources"]["few"] == pytest.approx(few, abs=1e-5)


def test_chat_is_trained_and_scored_on_its_replies_alone(tmp_path):
    path = write_jsonl(tmp_path / "chat.jsonl", [chat(question, "yes") for question in "abcd"])
    source = {"path": str(path), "chat_template": TEMPLATE}
    values = tiny(tmp_path, data={"train": source, "seq_len": 32}, validation={"sets": [source]})
    result = train(values)["0"]
    assert (result["documents"], result["tokens"]) == (4, 4 * 4)  # "yes" and the end of the turn
    assert {record["tokens"] for record in records(values, "train")} == {8 * 4}
    assert result["delta"] < -0.5


def test_an_alpaca_file_trains_as_the_same_chats_written_as_messages(tmp_path):
    forms = {
        "alpaca": [{"instruction": "say", "input": word, "output": word} for word in "abcd"],
        "messages": [chat(f"say\n{word}", word) for word in "abcd"],
    }
    curves = []
    for name, rows in forms.items():
        path = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        data = {"train": {"path": str(path), "chat_template": TEMPLATE}, "seq_len": 32}
        values = tiny(tmp_path / name, data=data, validation=...)
        train(values)
        curves.append([(record["loss"], record["tokens"]) for record in records(values)])
    assert curves[0] == curves[1]
    assert {tokens for _, tokens in curves[0]} == {8 * 2}  # a letter and the end of the turn


def test_token_files_give_the_losses_of_the_text_that_they_hold(tmp_path):
    documents = texts(9)
    tokens = [token for text in documents for token in (BOS, *text.encode(), EOS)]
    np.array(tokens, np.uint16).tofile(tmp_path / "set.bin")
    sources = {
        "text": write_texts(tmp_path / "set.jsonl", documents),
        "tokens": {"path": str(tmp_path / "set.bin"), "dtype": "uint16"},
    }
    curves = []
    for name, source in sources.items():
        values = tiny(tmp_path / name, data={"train": source}, validation={"sets": [source]})
        assert (train(values)["0"]["bits_per_byte"] is None) == (name == "tokens")
        curves.append([(record["loss"], record["tokens"]) for record in records(values)])
    assert curves[0] == curves[1]
