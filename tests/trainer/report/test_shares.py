import pytest

from heldout.trainer.report.shares import ShareHistory
from tests.trainer.report.synthetic import blended, train_record
from tests.trainer.tracking.records import blend, steering


def rounded(history, source):
    return [(step, round(share, 9)) for step, share in history.of(source)]


def test_a_change_is_placed_at_its_record_and_not_at_the_next_logged_step():
    train = [blended(10, web=1.0), blended(20, web=0.75, books=0.25), blended(30, books=1.0)]
    history = ShareHistory(train, [blend(13, web=0.75, books=0.25), blend(20, books=1.0)])
    assert history.of("web") == [(0, 1), (13, 0.75), (20, 0), (30, 0)]
    assert history.of("books") == [(0, 0), (13, 0.25), (20, 1), (30, 1)]
    assert history.mean("books") == pytest.approx((7 * 0.25 + 10) / 30)


def test_rounds_before_and_between_logged_steps_share_out_the_rest_in_proportion():
    train = [blended(10, replay=0.4, a=0.4, b=0.2), blended(20, replay=0.1, a=0.6, b=0.3)]
    moves = [(3, 0.1, 0.25), (6, 0.25, 0.4), (12, 0.4, 0.7), (15, 0.7, 0.1), (20, 0.1, 0.9)]
    history = ShareHistory(train, [steering(*move) for move in moves])
    steps = [0, 3, 6, 12, 15, 20]  # no update follows the last round, so its 0.9 is not drawn
    assert rounded(history, "replay") == [*zip(steps, [0.1, 0.25, 0.4, 0.7, 0.1, 0.1], strict=True)]
    assert rounded(history, "b") == [*zip(steps, [0.3, 0.25, 0.2, 0.1, 0.3, 0.3], strict=True)]


def test_two_sources_steered_in_one_round_both_get_their_shares():
    train = [blended(2, replay=0.1, maths=0.1, web=0.8), blended(9, web=1.0)]
    both = [steering(4, 0.1, 0.2), steering(4, 0.1, 0.3, set="sums", source="maths")]
    history = ShareHistory(train, [*both, blend(6, web=1.0)])
    assert history.changes[4] == pytest.approx({"replay": 0.2, "maths": 0.3, "web": 0.5})


def test_steps_that_recorded_no_shares_are_left_blank():
    old = train_record(10) | {"sources": {"a": {"samples": 8}, "b": {"samples": 8}}}
    assert ShareHistory([old], []).sources == []
    assert ShareHistory([old, blended(20, a=0.5, b=0.5)], []).of("a") == [(10, 0.5), (20, 0.5)]
