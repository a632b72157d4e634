"""An export is used as a user would use it: given its template, it answers and stops."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer import Recipe
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.runs import BOS, EOS, SIZES, changed, evaluate, records, tiny, train
from tests.trainer.model.folders import exported, starting_from, write_model
from tests.trainer.model.transforms.test_lora import in_peft
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)
MARKERS, END = ["<turn>", "<end>"], 259
ANSWERS = {"1+1": "two", "2+2": "four"}


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def chat_run(folder, family="llama", model=None, template=TEMPLATE, **changes):
    write_model(folder / "base", family, sizes=SIZES | {"hidden_size": 32, "head_dim": 8})
    lines = [json.dumps({"messages": exchange(*pair)}) + "\n" for pair in ANSWERS.items()]
    (folder / "chats.jsonl").write_text("".join(lines))
    source = {"path": str(folder / "chats.jsonl")}
    if template:
        (folder / "mine.jinja").write_text(template)
        source["chat_template"] = str(folder / "mine.jinja")
    values = starting_from(
        folder / "base",
        model,
        data={"train": source, "seq_len": 32},
        training={"train_iters": 60, "global_batch_size": 2},
        optimizer={"lr": 2e-2},
        validation={"sets": {"chats": source}, "eval_interval": ...},
    )
    return changed(values, **changes)


def assert_answers_and_stops(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for question, answer in ANSWERS.items():
        asked = exchange(question, "")[:1]
        inputs = tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
        assert reply.tolist() == [*answer.encode(), END]


def trained_ids(values):
    job = plan_job(Recipe.model_validate(values), 1, UserParts(), training=True)
    return job.corpora["train"].document(0).tolist()


@pytest.mark.parametrize(
    ("family", "lora"), [("llama", True), ("llama", None), ("qwen2", None), ("gemma", True)]
)
def test_a_base_model_learns_a_template_with_new_markers(tmp_path, family, lora):
    values = chat_run(tmp_path, family, {"add_tokens": MARKERS, "lora": lora})
    train(values)
    assert_answers_and_stops(exported(tmp_path / "run", out := tmp_path / "out"), out)

    tokenizer, messages = AutoTokenizer.from_pretrained(out), exchange("1+1", "two")
    expected = [258, *b"u:1+1", END, 258, *b"a:two", END]
    assert trained_ids(values) == tokenizer.apply_chat_template(messages)["input_ids"] == expected
    assert tokenizer(tokenizer.apply_chat_template(messages, tokenize=False)).input_ids == expected
    if lora:
        peft = in_peft(values, adapter := tmp_path / "adapter")
        peft.generation_config = peft.generation_config.from_pretrained(adapter)
        assert_answers_and_stops(peft, adapter)


def test_another_models_tokenizer_brings_its_template_and_its_stop(tmp_path):
    other = tmp_path / "instruct"
    load_tokenizer("bytes").with_tokens(MARKERS).with_template(TEMPLATE).save(other)
    values = chat_run(tmp_path, template=None, data={"tokenizer": str(other)})
    write_model(tmp_path / "base", "llama", sizes=SIZES | {"vocab_size": 260})
    train(values)
    assert_answers_and_stops(exported(tmp_path / "run", tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize("names_base", [False, True])
def test_a_second_stage_keeps_the_template_that_the_first_trained(tmp_path, names_base):
    first = chat_run(tmp_path, model={"add_tokens": MARKERS, "lora": True})
    ended = train(first)["chats"]["loss"]
    chats = first["data"]["train"]["path"]
    second = changed(
        first,
        run_dir=tmp_path / "two",
        model=...,
        data={"train": chats},
        training={"train_iters": 2, "exit_interval": 1},
        optimizer={"lr": 1e-5},
        validation={"sets": {"chats": chats}},
        checkpoint={"finetune_from": first["run_dir"]},
    )
    with_base = changed(second, model={"from_pretrained": str(tmp_path / "base")})
    second, otherwise = (with_base, second) if names_base else (second, with_base)
    assert evaluate(second)["chats"]["loss"] == pytest.approx(ended, abs=1e-5)
    train(second)
    assert train(otherwise)["chats"]["loss"] == evaluate(otherwise)["chats"]["loss"]
    assert records(second, "validation")[0]["loss"] == pytest.approx(ended, abs=1e-5)
    assert_answers_and_stops(exported(tmp_path / "two", tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_the_sources_generation_settings_are_kept(tmp_path, family):
    write_model(folder := tmp_path / "base", family)
    settings = {"eos_token_id": [EOS, 258], "do_sample": True, "temperature": 0.6, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    train(starting_from(folder))
    shutil.rmtree(folder)
    config = exported(tmp_path / "run", tmp_path / "out").generation_config
    assert {key: getattr(config, key) for key in settings} == settings


def test_after_plain_text_the_tokenizer_adds_bos_and_scores_still_pair(tmp_path):
    values = tiny(tmp_path)
    fingerprint = load_tokenizer("bytes").fingerprint
    loss = train(values)["a"]["loss"]
    exported(tmp_path / "run", out := tmp_path / "out")
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert AutoTokenizer.from_pretrained(out)("hi").input_ids == [BOS, *b"hi"]
    assert load_tokenizer(str(out)).fingerprint == fingerprint
    assert evaluate(starting_from(out, run_dir=...))["a"]["loss"] == pytest.approx(loss, abs=1e-6)


def test_a_template_that_cannot_stop_or_that_differs_is_warned_of(tmp_path, capsys):
    values = chat_run(tmp_path, training={"train_iters": 1})
    other = TEMPLATE.replace("<end>", "{{ eos_token }}")
    values["validation"]["sets"] = {"b": values["data"]["train"] | {"chat_template": other}}
    (plain := tmp_path / "plain.jsonl").write_text('{"prompt": "1+1", "completion": "two"}')
    train(values)
    warnings = said(capsys)
    evaluate(changed(values, validation={"sets": {"c": str(plain)}}))
    assert "validation.sets.c does not use the chat template" in said(capsys)
    values["data"]["train"]["chat_template"] = other
    train(
        changed(values, run_dir=tmp_path / "two", checkpoint={"finetune_from": values["run_dir"]})
    )
    assert "trains another chat template than its checkpoint" in said(capsys)
    assert "ends a reply with no special token" in warnings
    assert "validation.sets.b does not use the chat template" in warnings


@pytest.mark.parametrize(
    ("model", "is_warned"),
    [({"lora": True}, True), ({"lora": True, "add_tokens": "<end>"}, False), ({}, False)],
)
def test_a_stop_token_that_cannot_be_learnt_is_warned_of(tmp_path, caplog, model, is_warned):
    values = chat_run(tmp_path, model=model)
    write_model(tmp_path / "base", "llama", sizes=SIZES | {"vocab_size": 260})
    load_tokenizer("bytes").with_tokens(MARKERS).save(tmp_path / "base")
    trained_ids(values)
    assert ('train it with model.add_tokens: ["<end>"]' in caplog.text) == is_warned


def test_a_tokenizer_with_other_ids_is_warned_of(tmp_path, caplog):
    values = chat_run(tmp_path, data={"tokenizer": "bytes"})
    trained_ids(values)
    assert "misread" not in caplog.text
    definition = json.loads((tmp_path / "base/tokenizer.json").read_text())
    definition["model"]["vocab"] = {t: i ^ 1 for t, i in definition["model"]["vocab"].items()}
    (tmp_path / "base/tokenizer.json").write_text(json.dumps(definition))
    trained_ids(values)
    assert "has only 1% of the model's own tokens at their ids" in caplog.text


def test_a_released_run_is_exported_with_its_template(tmp_path, monkeypatch):
    fixture = Path(__file__).parents[2] / "fixtures/released/blend"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "blend"))
    Path("chats.jsonl").unlink()
    model = exported(Path("run"), tmp_path / "out")
    template = AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert template.strip() == Path("chat.jinja").read_text().strip()
    assert model.generation_config.eos_token_id == EOS
