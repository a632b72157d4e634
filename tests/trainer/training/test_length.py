"""A run's length and its schedule, given in epochs, tokens and ratios."""

import math

import pytest

from heldout.trainer import Recipe, RunError, Trainer
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.runs import assert_same_run, changed, records, save, texts, tiny, train, write_texts


def pairs(documents):
    return sum(len(text.encode()) + 1 for text in documents)


def lasting(folder, **length):
    return tiny(folder, training={"train_iters": ..., **length})


def steps(values):
    job = plan_job(Recipe.model_validate(values), 1, UserParts(), training=True)
    return job.recipe.training.train_iters


@pytest.mark.parametrize("epochs", [0.01, 1, 2.5])
def test_epochs_are_rounded_up_to_whole_steps(tmp_path, epochs):
    assert steps(lasting(tmp_path, epochs=epochs)) == math.ceil(epochs * pairs(texts(40)) / 128)


@pytest.mark.parametrize(
    ("tokens", "expected"), [(128, 1), (129, 2), ("1.5K", 12), ("10B", 78_125_000), (2e6, 15_625)]
)
def test_tokens_count_seq_len_for_each_sample(tmp_path, tokens, expected):
    assert steps(lasting(tmp_path, train_tokens=tokens)) == expected


def test_a_weighted_blend_counts_the_epochs_of_the_source_that_is_named(tmp_path):
    small, large = texts(10, seed=1), texts(200, seed=2)
    blend = {
        "small": {"path": write_texts(tmp_path / "s.jsonl", small), "weight": 1},
        "large": {"path": write_texts(tmp_path / "l.jsonl", large), "weight": 3},
    }
    values = changed(lasting(tmp_path, epochs={"small": 2}), data={"train": blend})
    assert steps(values) == math.ceil(2 * pairs(small) * 4 / 128)
    by_size = {name: source["path"] for name, source in blend.items()}
    unweighted = changed(values, data={"train": by_size}, training={"epochs": 2})
    assert steps(unweighted) == math.ceil(2 * pairs(small + large) / 128)
    for epochs, message in (
        (2, "name the one to count"),
        ({"tiny": 1}, 'no source is named "tiny"'),
    ):
        with pytest.raises(RunError, match=message):
            train(changed(values, training={"epochs": epochs}))


@pytest.mark.slow
def test_a_run_in_the_users_units_is_the_run_in_steps(tmp_path):
    ratios = {"schedule": "wsd", "warmup_ratio": 0.25, "decay_ratio": 0.3, "min_lr_ratio": 0.5}
    values = changed(lasting(tmp_path, train_tokens=1200, exit_interval=6), optimizer=ratios)
    train(values)
    stored = Recipe.load(tmp_path / "run/recipe.yaml")
    assert (stored.training.train_tokens, stored.optimizer.warmup_ratio) == (1200, 0.25)
    Trainer(stored).train()

    counts = {"schedule": "wsd", "warmup_iters": 3, "decay_iters": 3, "min_lr": 5e-3}
    expected = tiny(tmp_path / "steps", training={"train_iters": 10}, optimizer=counts)
    train(expected)
    assert_same_run(values, expected)
    assert [r["consumed_tokens"] for r in records(values, "train")] == list(range(128, 1281, 128))


def test_a_resume_with_another_batch_still_ends_at_the_same_token(tmp_path, capsys):
    values = lasting(tmp_path, train_tokens=512)
    train(changed(values, training={"exit_interval": 2}))
    train(changed(values, training={"global_batch_size": 4}))
    consumed = [r["consumed_tokens"] for r in records(values, "train")]
    assert consumed == [128, 256, 320, 384, 448, 512]
    assert "train_tokens sets the cosine schedule's length" in capsys.readouterr().out
    with pytest.raises(RunError, match=r"train_tokens ends at step 2, but .* at step 6"):
        train(changed(values, training={"global_batch_size": 4, "train_tokens": 256}))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.train_iters=3", "train_iters and epochs each set the run's length"),
        ("training.epochs=0", r"^training.epochs: expected greater than 0"),
        ("training.epochs=two", r"^training.epochs: expected a number"),
        ("training.epochs={train: -1}", r"training.epochs.train: expected greater than 0"),
        ("training.train_tokens=lots", "such as 500000, 300M or 1.5B"),
        ("optimizer={warmup_ratio: 0.1, warmup_iters: 2}", "set the same thing"),
        ("optimizer.warmup_ratio=3", "less than or equal to 1"),
        ("optimizer.decay_ratio=0.1", "decay_ratio is for schedule: wsd"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, override, message):
    with pytest.raises(RunError, match=message):
        Recipe.load(save(lasting(tmp_path, epochs=1), tmp_path / "recipe.yaml"), [override])
