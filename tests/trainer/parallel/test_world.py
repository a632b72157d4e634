"""Ranks that differ raise one message, once, and never hang."""

from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

from heldout.trainer import RunError
from heldout.trainer.parallel.joining import join
from heldout.trainer.parallel.world import World
from tests.ranks import run_ranks, try_ranks
from tests.runs import changed, texts, tiny, train, write_texts

pytestmark = pytest.mark.slow


def _train_own(recipes):
    train(recipes[dist.get_rank()])


def refusal(*recipes):
    outcomes = try_ranks(len(recipes), _train_own, recipes, deadline=60)
    assert all(isinstance(outcome.error, RunError) for outcome in outcomes), outcomes
    (message,) = {str(outcome.error) for outcome in outcomes}
    return message


def with_sets(values, **sets):
    return changed(values, validation={"sets": sets})


@pytest.fixture
def values(tmp_path):
    return tiny(tmp_path)


def test_a_rank_with_fewer_sets_is_named(values):
    short = with_sets(values, a=values["validation"]["sets"]["a"])
    heading, most, odd = refusal(values, short, values).splitlines()
    assert heading == "ranks disagree on the validation sets:"
    assert most.startswith("rank 0, 2: 2, among them b (") and odd.startswith("rank 1: 1: a (")


def test_sets_with_other_names_or_in_another_order_are_refused(values):
    a, b = values["validation"]["sets"].values()
    assert "rank 1: 2, among them c (" in refusal(values, with_sets(values, a=a, c=b))
    assert "rank 1: 2: b (" in refusal(values, with_sets(values, b=b, a=a))


def test_a_set_whose_content_differs_is_named(values, tmp_path):
    stale = write_texts(tmp_path / "stale.jsonl", texts(3, seed="stale"))
    message = refusal(values, with_sets(values, a=values["validation"]["sets"]["a"], b=stale))
    assert "rank 0: 2, among them b (" in message and "rank 1: 2, among them b (" in message


def test_a_file_that_one_rank_cannot_read_stops_all(values, tmp_path):
    message = refusal(values, with_sets(values, a=str(tmp_path / "unmounted.jsonl")))
    assert message.startswith("rank 1: validation.sets.a") and "unmounted.jsonl" in message
    assert not Path(values["run_dir"], "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("seed", {"seed": 1}),
        ("training.global_batch_size", {"training": {"global_batch_size": 4}}),
        ("validation.eval_interval", {"validation": {"eval_interval": 3}}),
        ("parallelism.tp", {"parallelism": {"tp": 2}}),
    ],
)
def test_ranks_with_different_recipes_are_told_the_key(values, key, changes):
    assert f"among them {key} (" in refusal(values, changed(values, **changes))


def _subjects_agreed_on(values):
    with patch.object(World, "agree", autospec=True, side_effect=World.agree) as agree:
        train(values)
    return [call.args[1] for call in agree.call_args_list]


def test_sets_are_compared_once_however_many_rounds_there_are(values):
    assert run_ranks(2, _subjects_agreed_on, values)[0].count("the validation sets") == 1


def _exchange():
    with join(timedelta(minutes=1)) as world:
        with pytest.raises(RunError, match=r"^rank 0: .*No such file"):
            world.from_first(Path("no-such-file").read_text)
        rank = world.rank
        return world.gather(rank), world.highest(10 * rank), world.from_first(lambda: rank)


def test_every_rank_gets_the_same_answers_and_the_first_ranks_errors():
    assert run_ranks(3, _exchange) == [([0, 1, 2], 20, 0)] * 3
