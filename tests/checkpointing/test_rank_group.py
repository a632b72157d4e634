import pytest

from heldout.checkpointing.errors import CheckpointError
from heldout.checkpointing.rank_group import RankGroup
from tests.checkpointing.saving import my_rank, world
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def refuse(*_):
    raise CheckpointError("no")


def talk():
    ranks, asked, errors = RankGroup(world(), "cannot talk"), [], []

    def answer(questions):
        asked.extend(questions)
        return [question.upper() for question in questions]

    for attempt in (lambda: ranks.first(refuse), lambda: ranks.ask_first(0, refuse)):
        with pytest.raises(CheckpointError) as caught:
            attempt()
        errors.append(str(caught.value))
    reply = ranks.ask_first("x" * my_rank(), answer)
    return ranks.first(lambda: f"from {my_rank()}"), reply, asked, errors


def test_only_rank_0_hears_the_questions_and_all_hear_of_its_failure():
    errors = ["cannot talk: no (on rank 0)", "cannot talk: no"]
    assert run_ranks(3, talk) == [
        ("from 0", "", ["", "x", "xx"], errors),
        ("from 0", "X", [], errors),
        ("from 0", "XX", [], errors),
    ]
