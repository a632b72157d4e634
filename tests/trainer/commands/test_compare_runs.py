"""`heldout compare` of runs and checkpoints, on the sets of those runs."""

import shutil
from pathlib import Path

import pytest

from heldout.trainer import Recipe
from tests.data.helpers import TEMPLATE, write_jsonl
from tests.runs import records, save, texts, tiny, train, write_texts
from tests.test_released import FIXTURES
from tests.trainer.commands.comparing import (
    GPT2,
    Command,
    assert_has,
    bpe_model_in,
    byte_nats,
    in_nats,
    model_in,
)
from tests.trainer.model.folders import exported, starting_from

pytestmark = pytest.mark.slow

SET_A, SET_B = texts(7, seed="a"), texts(3, seed="b")


@pytest.fixture
def compare(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return Command(capfd)


def trained(name, **changes):
    """Trains the run `name/run`, and returns its recipe."""
    values = tiny(name, **changes)
    train(values)
    return values


def model_of(name):
    return exported(Path(name, "run"), Path(name, "export"))


def holding_out(amount, path="train.jsonl"):
    write_texts(path, texts(40, seed="held"))
    return {"train": {"path": path, "holdout": amount}}


def assert_is_the_runs_last_change(record, values):
    logged = records(values, "validation", record["set"])[-1]
    assert logged["delta"] != 0
    fields = {"b": "loss", "difference": "delta", "difference_stderr": "delta_stderr"}
    fields |= {"documents": "documents", "size": "tokens"}
    assert_has(record, {ours: logged[theirs] for ours, theirs in fields.items()})


def test_a_run_against_its_first_checkpoint_gives_its_own_changes_and_is_not_written_to(compare):
    values = trained("x", data=holding_out(6) | {"cache_dir": "x/run/cache"})
    shutil.rmtree("x/run/cache")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path("x/run").rglob("*")}

    before = files()
    found = compare("x/run/checkpoints/step-00000000", "x/run")
    assert list(found) == ["holdout", "a", "b"]
    for record in found.values():
        assert_is_the_runs_last_change(record, values)
    assert files() == before
    assert "B: x/run at step 4" in compare.said


@pytest.mark.parametrize("family", [{}, {"model_type": "gpt2", "sizes": GPT2}])
@pytest.mark.parametrize("change", [{}, {"lora": {"rank": 2}}, {"add_tokens": ["<x>", "<y>"]}])
def test_a_fine_tuned_run_is_compared_with_its_base(compare, family, change):
    base = model_in(Path("base"), **family)
    train(starting_from(Path("base"), change))
    record = compare("base", "run")["a"]
    tuned = exported(Path("run"), Path("export"))
    assert_has(record, in_nats(byte_nats(base, SET_A), byte_nats(tuned, SET_A)))


@pytest.mark.parametrize("family", [{}, {"model_type": "gpt2", "sizes": GPT2}])
def test_an_adapter_whose_base_is_gone_is_refused_before_a_is_scored(compare, family):
    model_in(Path("base"), **family)
    train(starting_from(Path("base"), {"lora": {"rank": 2}}))
    Path("base").rename("moved")
    assert compare.refusal("moved", "run").startswith("B (run): the adapter's base")
    assert compare.said.endswith("Restore it, or compare an export of the run, made with --base\n")


def test_a_run_needs_neither_the_model_it_began_from_nor_its_training_data(compare):
    model_in(Path("base"))
    values = starting_from(Path("base"))
    train(values)
    shutil.rmtree("base")
    Path("train.jsonl").unlink()
    assert_is_the_runs_last_change(compare("run/checkpoints/step-00000000", "run")["a"], values)


def test_two_runs_are_compared_on_the_sets_of_both(compare):
    other = texts(5, seed="other")
    sets = {
        "a": "y/a.jsonl",  # the same documents in another file
        "b": {"path": write_texts("other.jsonl", other), "eval_iters": 1},
        "c": {"path": "x/b.jsonl", "max_regression": 9},
    }
    trained("x")
    trained("y", seed=1, validation={"sets": sets, "test": "other.jsonl"})
    x, y = model_of("x"), model_of("y")
    found = compare("x/run", "y/run")
    expected = {"a": SET_A, "b (A)": SET_B, "c": SET_B, "b (B)": other, "test": other}
    assert found.keys() == expected.keys()
    for name, documents in expected.items():
        assert_has(found[name], in_nats(byte_nats(x, documents), byte_nats(y, documents)))

    changes = ("sets.c=null", "sets.b=other.jsonl", "sets.new=x/b.jsonl", "test=null")
    overridden = compare("x/run", "y/run", *(f"validation.{change}" for change in changes))
    assert list(overridden) == ["a", "b", "new"]
    assert_has(overridden["b"], {"difference": found["b (B)"]["difference"]})
    assert_has(overridden["new"], {"difference": found["c"]["difference"]})

    recipe = save({"data": {"seq_len": 16}, "validation": {"sets": {"only": "y/a.jsonl"}}}, "r")
    assert list(compare("x/run", "y/run", recipe)) == ["only"]


def test_runs_of_two_lengths_are_scored_at_the_shorter(compare):
    trained("x")
    trained("y", data={"seq_len": 8})
    x, y = (byte_nats(model_of(name), SET_A, seq_len=8) for name in "xy")
    assert_has(compare("x/run", "y/run")["a"], in_nats(x, y))
    assert "seq_len 16 and 8; both are scored at 8" in compare.said
    assert compare.refusal("x/run", "y/run", "data.seq_len=16").startswith("B (y/run): ")


def test_a_deferred_set_is_compared(compare):
    trained("x", validation={"sets": {"a": "x/a.jsonl", "b": {"path": "x/b.jsonl", "deferred": 1}}})
    assert compare("x/run", "x/run")["b"]["documents"] == len(SET_B)


def test_a_holdout_is_the_runs_own_under_any_tokenizer(compare):
    data = holding_out(0.25)
    # The other tokenizer skips these, so by itself it would hold out fewer.
    write_texts("train.jsonl", [*texts(40, seed="held"), *("x" * n for n in range(1, 21))])
    values = trained("x", data=data)
    bpe_model_in(Path("bpe"))
    record = compare("bpe", "x/run")["holdout"]
    left_out = int(record["note"].split()[2])
    assert record["documents"] + left_out == records(values, name="holdout")[-1]["documents"] == 15


@pytest.mark.parametrize("copy", ["train.jsonl", "copy.jsonl"])
def test_a_holdout_keeps_only_documents_that_neither_run_trained_on(compare, copy):
    fewer = trained("x", data=holding_out(4))
    trained("y", data=holding_out(10, copy))
    found = compare("y/run", "x/run")
    assert list(found) == ["holdout", "a", "b"]
    logged = records(fewer, name="holdout")[-1]
    assert_has(found["holdout"], {"b": logged["loss"], "documents": 4})

    trained("z", data={"train": copy})
    record = compare("x/run", "z/run")["holdout"]
    assert record["difference"] is None and "B was trained on these" in record["note"]


def test_a_run_is_prompted_with_the_template_that_it_was_trained_on(compare):
    chats = [{"prompt": text[:3], "completion": text} for text in texts(12, longest=8)]
    source = {"path": str(write_jsonl(Path("chats.jsonl"), chats)), "chat_template": TEMPLATE}
    values = trained("x", data={"train": source}, validation={"sets": {"chats": source}})
    first, plain = "x/run/checkpoints/step-00000000", "validation.sets.chats=chats.jsonl"
    assert_is_the_runs_last_change(compare(first, "x/run", plain)["chats"], values)


def test_a_run_with_no_checkpoint_is_refused(compare):
    trained("x")
    shutil.copytree("x/run", "young", ignore=shutil.ignore_patterns("step-*"))
    assert "B (young): " in compare.refusal("x/run", "young")
    assert "holds no checkpoint" in compare.said


@pytest.mark.parametrize("name", ["text", "blend", "misread"])
def test_a_released_runs_sets_are_read_as_that_run_read_them(compare, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, name))
    found = compare("run", "run")
    logged = [r for r in records({"run_dir": "run"}, "validation") if r["step"] == 4]
    config = Recipe.load("recipe.yaml").validation
    whole = [r for r in logged if not config.iters_of(config.sets[r["set"].partition("/")[0]])]
    assert whole
    for record in whole:
        assert_has(found[record["set"]], {"a": record["loss"], "size": record["tokens"]})


def test_a_run_of_a_users_own_module_is_refused(compare, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "program", "program"))
    error = compare.refusal("run", "run", f"validation.sets.a={write_texts('a.jsonl', SET_A)}")
    assert error.startswith("A (run): it trained a module from Python")
