"""`heldout compare` opens a task once for two models that it would ask the same."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer import Recipe
from heldout.trainer.setup import compared_tasks
from heldout.trainer.tasks.task import Prompting


def prompting(**ids):
    return Prompting(load_tokenizer("bytes", **ids), 16, 258, True, (257,), 0)


@pytest.mark.parametrize(
    ("change", "times"),
    [
        ({}, 1),
        ({"stop_ids": (257, 10)}, 2),
        ({"tokenizer": prompting(eos_id=256).tokenizer}, 2),
        ({"tokenizer": prompting().tokenizer.with_template("{{ messages }}")}, 2),
    ],
)
def test_a_task_is_opened_again_only_for_a_model_that_is_prompted_otherwise(
    monkeypatch, change, times
):
    promptings, opened = [prompting(), replace(prompting(), **change)], []
    monkeypatch.setattr(compared_tasks, "_promptings", lambda models: promptings)
    monkeypatch.setattr(compared_tasks, "task_sets", lambda *given: opened.append(given[2]) or [])
    recipe = Recipe.load(None, ["data.seq_len=16", "validation.tasks=hellaswag"])
    compared_tasks.open_tasks(SimpleNamespace(recipes={None: recipe}, model=recipe.model), ())
    assert opened == promptings[:times]
