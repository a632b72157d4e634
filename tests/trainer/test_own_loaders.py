"""A user's loaders, scored by a bigram table whose loss takes one line to work out."""

from itertools import count, cycle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from heldout.trainer import DataError, Recipe, RunError, Trainer
from tests.ranks import run_ranks, try_ranks
from tests.runs import assert_same_run, changed, records, state, tiny, write_texts

pytestmark = pytest.mark.slow

TABLE = torch.randn(258, 258, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def rows(number, width=6, seed=0):
    return torch.randint(258, (number, width), generator=torch.Generator().manual_seed(seed))


def loss_of(*batches):
    nats = [
        F.cross_entropy(TABLE[row[:-1]], row[1:], reduction="none") for b in batches for row in b
    ]
    return pytest.approx(torch.cat(nats).mean().item(), abs=1e-12)


def recipe(folder, **changes):
    values = {
        "run_dir": str(folder / "run"),
        "data": {"seq_len": 8},
        "training": {"train_iters": 3, "global_batch_size": 4, "precision": "float64"},
        "optimizer": {"lr": 0, "schedule": "constant"},
        "validation": {"eval_interval": 1, "eval_at_step_zero": True},
        "logging": {"tensorboard": False},
    }
    return changed(values, **changes)


def trainer(values, sets=None, train=None):
    return Trainer(
        Recipe.model_validate(values),
        model=nn.Embedding.from_pretrained(TABLE.clone(), freeze=False),
        train_loader=[rows(4)] if train is None else train,
        validation_loaders=sets,
    )


def losses(values, name="0"):
    return [record["loss"] for record in records(values, "validation", name)]


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(rows(7))


def test_every_kind_of_loader_is_scored_whole_under_its_name(tmp_path):
    tokens = rows(7)
    sets = {
        "list": list(tokens.split(2)),
        "generator": (batch for batch in tokens.split(3)),
        "no len": DataLoader(Streamed(), 5),
        "stateful": StatefulDataLoader(tokens, 2),
        "dicts": DataLoader([{"input_ids": row} for row in tokens], 4, shuffle=True),
    }
    results = trainer(recipe(tmp_path), sets).evaluate()
    assert list(results) == list(sets)
    for record in results.values():
        assert (record["loss"], record["samples"], record["tokens"]) == (loss_of(tokens), 7, 35)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "names", "expected"),
    [
        (lambda loaders: loaders[0], None, ["0"]),
        (lambda loaders: [rows(3)], ["only"], ["only"]),
        (lambda loaders: loaders[:1], None, ["0"]),
        (lambda loaders: loaders, None, list("01234")),
        (lambda loaders: tuple(loaders), list("abcde"), list("abcde")),
    ],
)
def test_a_provider_of_one_set_works_like_one_of_five(tmp_path, given, names, expected):
    loaders = [DataLoader(rows(3 + seed, seed=seed), 2) for seed in range(5)]
    values = recipe(tmp_path, validation={"validation_set_names": names})
    results = trainer(values, lambda context: given(loaders)).evaluate()
    assert {name: record["loss"] for name, record in results.items()} == {
        name: loss_of(rows(3 + seed, seed=seed)) for seed, name in enumerate(expected)
    }


def test_rolling_fixed_whole_and_endless_sets_keep_their_windows_across_a_resume(tmp_path):
    tokens = rows(10)
    options = {"fixed": {"eval_window": "fixed"}, "whole": {"eval_iters": None}}
    values = recipe(tmp_path, validation={"eval_iters": 1, "loader_options": options})

    def sets(context):
        loaders = {name: DataLoader(tokens, 3) for name in ("rolling", "fixed", "whole")}
        others = {"endless": cycle(tokens.split(3)), "small": [tokens[:3]]}
        return loaders | others | {"stateful": StatefulDataLoader(tokens, 3)}

    trainer(changed(values, training={"exit_interval": 1}), sets).train()
    resumed = trainer(values, sets)
    resumed.train()
    windows = [loss_of(tokens[torch.arange(at, at + 4) % 10]) for at in (0, 4, 8, 12)]
    for name in ("rolling", "stateful", "endless"):
        assert losses(values, name) == windows
    assert losses(values, "fixed") == windows[:1] * 4
    assert losses(values, "whole") == [loss_of(tokens)] * 4
    assert losses(values, "small") == [loss_of(tokens[:3])] * 4
    counters = {"rolling": 16, "fixed": 16, "whole": 40, "endless": 16, "small": 12, "stateful": 16}
    assert state(values)["consumed_valid_samples_per_set"] == counters
    assert resumed.state.consumed_valid_samples == 116


def test_a_single_pass_loader_lasts_exactly_when_it_holds_the_samples_needed(tmp_path):
    def run(short):
        def provider(context):
            assert (context.samples_needed("once"), context.train_samples) == (16, 12)
            return {"once": iter(rows(16 - short).split(1))}

        values = recipe(tmp_path / str(short), validation={"eval_iters": 1})
        trainer(values, provider).train()
        return losses(values, "once")

    assert run(short=0) == [loss_of(window) for window in rows(16).split(4)]
    with pytest.raises(RunError, match="validation set once: its loader ran dry after 3 samples"):
        run(short=1)


@pytest.mark.parametrize(
    ("validation", "sets", "message"),
    [
        ({}, {"a": []}, "validation set a: its loader ran dry"),
        ({"eval_iters": 1, "eval_window": "fixed"}, iter([]), "needs a loader that restarts"),
        ({"validation_set_names": ["a"]}, [[], []], "1 name.s. for 2 set"),
        ({"loader_options": {"b": {}}}, {"a": []}, "no loader is named b"),
    ],
)
def test_sets_that_cannot_be_scored_are_refused(tmp_path, validation, sets, message):
    with pytest.raises(RunError, match=message):
        trainer(recipe(tmp_path, validation=validation), sets).evaluate()


def test_evaluate_after_train_repeats_the_last_round_of_files_and_loaders(tmp_path):
    file = write_texts(tmp_path / "set.jsonl", ["abc"])
    values = recipe(
        tmp_path,
        data={"tokenizer": "bytes"},
        optimizer={"lr": 0.1},
        validation={"sets": {"file": file}, "test": file},
    )
    run = trainer(values, {"mine": StatefulDataLoader(rows(4), 3)})
    trained, scored = run.train(), run.evaluate()
    assert list(trained) == list(scored) == ["file", "mine", "test"]
    assert losses(values, "file")[0] == loss_of(torch.tensor([[256, *b"abc", 257]]))
    assert scored["mine"]["delta"] < -0.1
    for key in ("step", "loss", "delta", "tokens"):
        assert [r[key] for r in scored.values()] == [r[key] for r in trained.values()]


def test_without_train_iters_a_run_is_one_pass_and_ends_with_a_round(tmp_path):
    values = recipe(tmp_path, training={"train_iters": ...}, validation={"eval_interval": ...})
    trainer(values, [rows(2)], iter(rows(10).split(3))).train()
    assert [r["loss"] for r in records(values, "train")] == list(map(loss_of, rows(10).split(4)))
    assert [record["step"] for record in records(values, "validation")] == [0, 3]


def test_a_training_loader_that_runs_dry_ends_the_run_with_a_warning(tmp_path, capsys):
    values = recipe(tmp_path)
    assert trainer(values, [rows(2)], iter([rows(5)])).train()["0"]["step"] == 2
    assert "ran dry before train_iters" in " ".join("".join(capsys.readouterr()).split())
    with pytest.raises(RunError, match="train_loader gave no data"):
        trainer(recipe(tmp_path / "empty"), train=[]).train()


def streamed(batches, replica):
    """Of several shapes, and with no `len`."""
    for index in range(batches):
        yield rows(1 + (index + replica) % 3, 2 + index % 7, seed=2 * index + replica)


def train_unevenly(values):
    def sets(context):
        sizes = {"long": (92, 91), "short": (3, 0), "late": (0, 3)}
        return {name: streamed(n[context.replica], context.replica) for name, n in sizes.items()}

    return trainer(values, sets, lambda c: streamed((3, 0)[c.replica], c.replica)).train()


def test_ranks_with_unequal_numbers_of_batches_finish_with_the_exact_value(tmp_path):
    values = recipe(tmp_path, training={"train_iters": ...}, validation=...)
    for results in run_ranks(2, train_unevenly, values):
        assert results["long"]["loss"] == loss_of(*streamed(92, 0), *streamed(91, 1))
        assert results["long"]["samples"] == 183 + 182
        assert results["short"]["loss"] == loss_of(*streamed(3, 0))
        assert results["late"]["loss"] == loss_of(*streamed(3, 1))
    assert state(values)["consumed_train_samples"] == 6


def train_in_parts(kind, *runs):
    def loader(context):
        mine = rows(13)[context.replica :: context.replicas]
        if kind == "stateful":
            return StatefulDataLoader(mine, 3)
        return DataLoader(mine, 3, shuffle=True)

    for values in runs:
        trainer(values, loader, loader).train()


@pytest.mark.parametrize("kind", ["stateful", "stateless"])
def test_loaders_resume_exactly_on_their_layout_and_are_refused_on_another(tmp_path, kind):
    whole = recipe(
        tmp_path, training={"train_iters": 7}, optimizer={"lr": 0.1}, validation={"eval_iters": 1}
    )
    parts = changed(whole, run_dir=tmp_path / "parts", training={"exit_interval": 3})
    run_ranks(2, train_in_parts, kind, whole, parts, parts, parts)
    assert_same_run(parts, whole)
    with pytest.raises(RunError, match=r"own loaders on 2 replica.*mean nothing on 1 replica"):
        train_in_parts(kind, parts)


def train_the_decoder(values):
    loaders = [[rows(3)], [rows(1, 9), rows(2, 3)]]
    recipe = Recipe.model_validate(values)
    results = Trainer(recipe, train_loader=[rows(5)], validation_loaders=loaders).train()
    return {name: record["loss"] for name, record in results.items()}


def test_virtual_stages_are_not_mistaken_for_sets(tmp_path):
    changes = {"model": {"num_hidden_layers": 4}, "training": {"train_iters": 1}}
    alone = tiny(tmp_path, data={"train": ...}, validation=..., **changes)
    expected = train_the_decoder(alone)
    staged = changed(alone, run_dir=tmp_path / "pp", parallelism={"pp": 2, "virtual_stages": 2})
    assert list(expected) == ["0", "1"]
    assert run_ranks(2, train_the_decoder, staged) == [pytest.approx(expected, abs=1e-5)] * 2


def score_a_bad_batch(values):
    def loader(context):
        return (rows(2, 20 if context.replica == 1 and n == 3 else 4) for n in count())

    trainer(values, loader).evaluate()


def test_a_bad_batch_on_one_rank_is_the_same_error_on_all(tmp_path):
    first, second = try_ranks(2, score_a_bad_batch, recipe(tmp_path))
    assert isinstance(first.error, DataError), first.trace
    assert str(first.error) == str(second.error)
    assert "validation set 0: a batch is 19 tokens wide" in str(first.error)
