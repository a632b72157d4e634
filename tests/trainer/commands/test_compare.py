"""`heldout compare` of model folders, on every kind of set."""

import contextlib
import io
import json
import weakref
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from heldout.trainer.setup import weight_scorer
from heldout.trainer.tracking.verdicts import Change, judge
from tests.data.helpers import TEMPLATE, write_jsonl
from tests.ranks import run_ranks
from tests.runs import BOS, EOS, save, texts, write_texts
from tests.trainer.command import heldout
from tests.trainer.commands.comparing import (
    GPT2,
    SEQ_LEN,
    Command,
    assert_has,
    bpe_model_in,
    byte_nats,
    in_bits,
    in_nats,
    model_in,
    target_nats,
)

pytestmark = pytest.mark.slow

TEXTS = texts(9, seed="compared")
LENGTH = f"data.seq_len={SEQ_LEN}"
ON_TEXTS = (LENGTH, "validation.sets.s=s.jsonl")
EXCHANGES = list(zip(texts(5, "asked", 8), texts(5, "answered", 12), strict=True))


@pytest.fixture
def compare(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write_texts("s.jsonl", TEXTS)
    return Command(capfd)


@pytest.fixture
def a(compare):
    return model_in(Path("a"))


@pytest.fixture
def b(compare):
    return model_in(Path("b"), 1)


def test_models_of_one_tokenizer_are_paired_in_nats(compare, a, b):
    (record,) = compare("a", "b", *ON_TEXTS).values()
    expected = in_nats(byte_nats(a, TEXTS), byte_nats(b, TEXTS))
    assert_has(record, expected)
    assert record.keys() == {"kind", "set", "verdict", *expected}
    assert (record["kind"], record["set"]) == ("comparison", "s")


def test_another_bos_keeps_the_closing_target(compare, a):
    b = model_in(Path("b"), 1, bos_token_id=1)
    record = compare("a", "b", *ON_TEXTS)["s"]
    assert_has(record, in_nats(byte_nats(a, TEXTS), byte_nats(b, TEXTS, bos=1)))


def test_another_eos_leaves_the_closing_target_out_of_both(compare, a):
    b = model_in(Path("b"), 1, bos_token_id=1, eos_token_id=2)
    record = compare("a", "b", *ON_TEXTS)["s"]
    both = byte_nats(a, TEXTS), byte_nats(b, TEXTS, bos=1, eos=2)
    assert_has(record, in_nats(*([nats[:-1] for nats in model] for model in both)))
    assert "closing tokens are left out" in record["note"]


def bits_against_bpe(a, b, encode, documents):
    ours = [nats[:-1] for nats in byte_nats(a, documents)]
    theirs = [target_nats(b, [0, *encode(text)]) for text in documents]
    return in_bits(ours, theirs, documents)


def test_other_tokenizers_are_paired_in_bits_per_byte(compare, a):
    b, encode = bpe_model_in(Path("b"))
    record = compare("a", "b", *ON_TEXTS)["s"]
    assert_has(record, bits_against_bpe(a, b, encode, TEXTS))
    assert "note" not in record


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_document_that_one_tokenizer_skips_is_left_out_of_both(compare, a, order):
    b, encode = bpe_model_in(Path("b"))
    write_texts("s.jsonl", [TEXTS[0], "xyz", "", *TEXTS[1:], TEXTS[0]])
    record = compare(*order, *ON_TEXTS)["s"]
    expected = bits_against_bpe(a, b, encode, [*TEXTS, TEXTS[0]])
    assert_has(record, {key: expected[key] for key in ("difference_stderr", "documents", "size")})
    assert_has(record, {"a": expected[order[0]], "b": expected[order[1]]})
    assert "left out 1 document " in record["note"] and "s.jsonl:2" in record["note"]


def test_a_tokenizer_that_drops_text_is_noted(compare, a):
    bpe_model_in(Path("b"))
    write_texts("s.jsonl", [*TEXTS, "abxyz"])
    note = compare("a", "b", *ON_TEXTS)["s"]["note"]
    assert note.startswith("B's tokenizer alters the text of 1 of the 10 documents")


def test_each_part_of_a_split_set_is_paired_or_skipped(compare, a):
    b, encode = bpe_model_in(Path("b"))
    records = [{"text": text, "kind": "known"} for text in TEXTS]
    write_jsonl(Path("s.jsonl"), [{"text": "xyz", "kind": "alien"}, *records])
    found = compare("a", "b", *ON_TEXTS, "validation.sets.s.split_by=kind")
    assert_has(found["s/known"], bits_against_bpe(a, b, encode, TEXTS))
    assert_has(found["s/alien"], {"difference": None, "documents": 0, "verdict": "unclear"})
    assert "warning: s/alien cannot be compared" in compare.said


def test_a_model_does_not_differ_from_itself(compare, a):
    record = compare("a", "a", *ON_TEXTS)["s"]
    assert (record["difference"], record["difference_stderr"]) == (0, 0)
    assert record["verdict"] == "unclear"


def test_one_document_has_a_difference_but_no_verdict(compare, a, b):
    write_texts("s.jsonl", TEXTS[:1])
    record = compare("a", "b", *ON_TEXTS)["s"]
    (ours,), (theirs,) = byte_nats(a, TEXTS[:1]), byte_nats(b, TEXTS[:1])
    assert_has(record, {"difference": (theirs - ours).mean(), "verdict": "unclear"})
    assert [record[f"difference_{end}"] for end in ("stderr", "low", "high")] == [None] * 3


def test_verdicts_are_corrected_and_intervals_are_not(compare, a):
    model_in(Path("b"), 5)
    documents = texts(240, seed="many")
    records = [{"text": text, "part": f"{i // 6:02}"} for i, text in enumerate(documents)]
    write_jsonl(Path("s.jsonl"), records)
    found = compare("a", "b", *ON_TEXTS, "validation.sets.s.split_by=part").values()

    changes = [Change(r["difference"], r["difference_stderr"], r["documents"]) for r in found]
    verdicts, each_alone = judge(changes), [judge([change])[0] for change in changes]
    assert [record["verdict"] for record in found] == verdicts != each_alone
    for record in found:
        margin = stats.t.ppf(0.975, 5) * record["difference_stderr"]
        assert record["difference_high"] == pytest.approx(record["difference"] + margin)


def write_chats():
    turns = ("user", "assistant")
    chats = [[{"role": r, "content": c} for r, c in zip(turns, e, strict=True)] for e in EXCHANGES]
    write_jsonl(Path("s.jsonl"), [{"messages": chat} for chat in chats])


def reply_nats(model, prompt_of, closing=()):
    found = []
    for question, answer in EXCHANGES:
        prompt = prompt_of(question)
        found.append(target_nats(model, [*prompt, *answer.encode(), *closing])[len(prompt) - 1 :])
    return found


def templated(question):
    return [BOS, *f"user: {question}".encode(), EOS, *b"\nassistant: "]


@pytest.mark.parametrize("own_template", [TEMPLATE, None])
def test_chats_are_paired_on_their_replies_and_a_missing_template_is_lent(compare, own_template):
    a, b = model_in(Path("a"), template=own_template), model_in(Path("b"), 1, template=TEMPLATE)
    write_chats()
    record = compare("a", "b", *ON_TEXTS)["s"]
    assert_has(record, in_nats(*(reply_nats(model, templated, [EOS]) for model in (a, b))))
    assert ("A has no chat template" in record.get("note", "")) == (own_template is None)


def test_each_model_is_prompted_with_its_own_template(compare):
    other = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ bos_token }}{% endfor %}"
    other += "{% if add_generation_prompt %}<assistant>{% endif %}"
    a, b = model_in(Path("a"), template=TEMPLATE), model_in(Path("b"), 1, template=other)
    write_chats()
    record = compare("a", "b", *ON_TEXTS)["s"]
    theirs = reply_nats(b, lambda question: [*f"<user>{question}".encode(), BOS, *b"<assistant>"])
    assert_has(record, in_nats(reply_nats(a, templated), theirs))
    assert "its own chat template" in record["note"]


def test_a_reply_that_one_template_trims_is_left_out(compare):
    model_in(Path("a"), template=TEMPLATE)
    model_in(Path("b"), 1, template=TEMPLATE.replace("m.content", "m.content | trim"))
    replies = ["ab", "c    ", "de"]
    write_jsonl(Path("s.jsonl"), [{"prompt": "a", "completion": reply} for reply in replies])
    record = compare("a", "b", *ON_TEXTS)["s"]
    assert (record["documents"], record["size"]) == (2, 6)
    assert "left out 1 document " in record["note"] and "s.jsonl:2" in record["note"]


def test_chats_are_refused_if_neither_model_has_a_template(compare, a, b):
    write_chats()
    assert "set chat_template" in compare.refusal("a", "b", *ON_TEXTS)


def test_answers_are_paired_in_bits_without_their_prompts(compare, a):
    b, encode = bpe_model_in(Path("b"))
    write_jsonl(Path("s.jsonl"), [{"prompt": f"{q}é", "completion": r} for q, r in EXCHANGES])
    ours = reply_nats(a, lambda question: [BOS, *f"{question}é".encode()])
    theirs = [target_nats(b, [0, *encode(f"{q}é{r}")])[-len(encode(r)) :] for q, r in EXCHANGES]
    record = compare("a", "b", *ON_TEXTS)["s"]
    assert_has(record, in_bits(ours, theirs, [reply for _, reply in EXCHANGES]))


def write_tokens():
    np.save("t.npy", np.array([i for text in TEXTS for i in (*text.encode(), EOS)], np.uint16))
    return "validation.sets.t=t.npy"


def test_stored_tokens_are_paired_where_the_vocabularies_agree(compare, a, b):
    record = compare("a", "b", LENGTH, write_tokens())["t"]
    assert_has(record, in_nats(byte_nats(a, TEXTS), byte_nats(b, TEXTS)))


def test_stored_tokens_are_divided_at_the_eos_that_they_were_written_with(compare, b):
    a = model_in(Path("a"), bos_token_id=1, eos_token_id=2)
    record = compare("a", "b", LENGTH, write_tokens())["t"]
    both = byte_nats(a, TEXTS, bos=1, eos=2), byte_nats(b, TEXTS)
    assert_has(record, in_nats(*([nats[:-1] for nats in model] for model in both)))


def test_stored_tokens_of_another_vocabulary_are_skipped(compare, a):
    bpe_model_in(Path("b"))
    found = compare("a", "b", *ON_TEXTS, write_tokens())
    assert found["s"]["documents"] == len(TEXTS)
    assert_has(found["t"], {"a": None, "difference": None, "documents": 0})
    assert "pre-tokenised" in found["t"]["note"] and "warning: t cannot be" in compare.said
    assert "pre-tokenised" in compare.refusal("a", "b", LENGTH, write_tokens())


def test_a_recipe_gives_whole_sets_but_not_the_model_or_its_tokenizer(compare, a):
    b, encode = bpe_model_in(Path("b"))
    values = {
        "model": {"from_pretrained": "elsewhere"},
        "data": {"seq_len": SEQ_LEN, "tokenizer": "bytes"},
        "validation": {"sets": {"s": "s.jsonl"}, "eval_iters": 1, "eval_global_batch_size": 2},
    }
    record = compare("a", "b", save(values, "recipe.yaml"))["s"]
    assert_has(record, bits_against_bpe(a, b, encode, TEXTS))
    assert "eval_iters is ignored" in compare.said and "data.tokenizer is not used" in compare.said


def test_data_tokenizer_serves_a_model_that_has_none(compare, a, b):
    Path("b/tokenizer.json").unlink()
    record = compare("a", "b", *ON_TEXTS, "data.tokenizer=bytes")["s"]
    assert_has(record, in_nats(byte_nats(a, TEXTS), byte_nats(b, TEXTS)))


def test_a_hub_id_is_a_model(compare, a, b, hub):
    hub.push("org/b", {path.name: path.read_bytes() for path in Path("b").iterdir()})
    record = compare("a", "org/b", *ON_TEXTS)["s"]
    assert_has(record, in_nats(byte_nats(a, TEXTS), byte_nats(b, TEXTS)))
    assert compare.refusal("a", "org/absent", *ON_TEXTS).startswith("B (org/absent): ")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("a", "b", LENGTH), "name at least one set"),
        (("a", "b", ON_TEXTS[1]), "data.seq_len"),
        (("a", *ON_TEXTS), "give both models first"),
        (("a", "b", "a"), "two models are compared at a time"),
        (("a", "s.jsonl", *ON_TEXTS), "B (s.jsonl) is a file"),
        (("a", ".", *ON_TEXTS), "B (.) is not a model folder, a run or a checkpoint"),
        (("a", "./no/such", *ON_TEXTS), 'B (./no/such): no folder "./no/such"'),
        (("a", "b", *ON_TEXTS, "validation.sets.t=t.jsonl"), "validation.sets.t: no file matches"),
        (("a", "b", *ON_TEXTS, "model.from_pretrained=a"), "A and B say which models"),
        (("a", "b", *ON_TEXTS, "model.implementation=fast"), "model.implementation"),
        (("a", "b", *ON_TEXTS, "--page", "no/page.html"), "--page: cannot write in"),
        (("a", "b", *ON_TEXTS, "--page", "a"), "--page: a is a folder"),
    ],
)
def test_a_mistake_is_found_before_anything_is_scored(compare, a, b, arguments, said):
    assert said in compare.refusal(*arguments)


def test_a_context_shorter_than_seq_len_is_refused(compare, a):
    model_in(Path("b"), model_type="gpt2", sizes=GPT2)
    error = compare.refusal("a", "b", *ON_TEXTS, "data.seq_len=33")
    assert error.startswith("B (b): data.seq_len 33 is past the model's context of 32")


@pytest.mark.parametrize("options", [{}, {"model_type": "gpt2", "sizes": GPT2}])
def test_damaged_weights_of_b_are_found_before_a_is_scored(compare, a, options):
    model_in(Path("b"), **options)
    weights = Path("b/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert compare.refusal("a", "b", *ON_TEXTS).startswith("B (b): ")


@pytest.mark.parametrize("options", [{}, {"model_type": "gpt2", "sizes": GPT2}])
def test_a_is_freed_before_b_is_built(compare, b, monkeypatch, options):
    model_in(Path("a"), **options)
    start, built = weight_scorer.start_engine, []

    def watched(*arguments):
        assert [weight for weights in built for weight in weights if weight() is not None] == []
        engine = start(*arguments)
        built.append([weakref.ref(weight) for weight in engine.model.parameters.values()])
        return engine

    monkeypatch.setattr(weight_scorer, "start_engine", watched)
    compare("a", "b", *ON_TEXTS)
    assert len(built) == 2 and all(built)


def test_the_table_and_the_page_show_the_difference(compare, a, b, capfd):
    ours, theirs = byte_nats(a, TEXTS), byte_nats(b, TEXTS)
    expected = in_nats(ours, theirs)
    assert heldout("compare", "a", "b", *ON_TEXTS) == 0
    out = capfd.readouterr().out
    margin = expected["difference_high"] - expected["difference"]
    assert f"{expected['difference']:+.4f} ±{margin:.4f}" in out
    assert "interval is a plain 95% one" in out and "verdicts are corrected" in out
    assert "Wrote comparison.html" in out
    most = np.argmax([abs((y - x).mean()) for x, y in zip(ours, theirs, strict=True)])
    assert TEXTS[most].strip() in Path("comparison.html").read_text("utf-8")

    compare("a", "b", *ON_TEXTS, "--page", "other.html")
    assert Path("other.html").is_file() and "Wrote other.html" in compare.said


def _on_a_rank(*arguments):
    """The exit status and stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return heldout("compare", *arguments, "--json"), out.getvalue()


@pytest.mark.parametrize("layout", ["{}", "{tp: 2}", "{pp: 2}"])
def test_two_ranks_give_the_same_comparison_once(compare, a, b, layout):
    first, second = run_ranks(2, _on_a_rank, "a", "b", *ON_TEXTS, f"parallelism={layout}")
    assert (first[0], second) == (0, (0, ""))
    assert_has(json.loads(first[1]), in_nats(byte_nats(a, TEXTS), byte_nats(b, TEXTS)))
    assert "s.jsonl" in Path("comparison.html").read_text("utf-8")


def test_two_ranks_pair_other_tokenizers_and_both_refuse_a_mistake(compare, a):
    b, encode = bpe_model_in(Path("b"))
    (_, out), _ = run_ranks(2, _on_a_rank, "a", "b", *ON_TEXTS)
    assert_has(json.loads(out), bits_against_bpe(a, b, encode, TEXTS))
    Path("b/model.safetensors").unlink()
    assert run_ranks(2, _on_a_rank, "a", "b", *ON_TEXTS) == [(1, "")] * 2
