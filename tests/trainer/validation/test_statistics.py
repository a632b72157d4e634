import math

import numpy as np
import pytest

from heldout.trainer.validation.records import group_fields
from heldout.trainer.validation.statistics import (
    DocumentScores,
    differences,
    estimate,
    weighted_average,
)


def scores(nats, targets, documents=None):
    documents = range(len(nats)) if documents is None else documents
    return DocumentScores(np.array(documents), np.array(nats, float), np.array(targets))


def test_two_documents_give_the_ratio_and_a_wide_t_interval():
    found = estimate(scores([2, 18], [2, 6]))  # 2 targets at loss 1, 6 at loss 3
    assert (found.mean, found.stderr) == (2.5, 0.75)
    margin = 0.75 * math.tan(0.475 * math.pi)  # with one degree of freedom, t is Cauchy
    assert found.interval() == pytest.approx((2.5 - margin, 2.5 + margin))


def test_one_document_has_no_error_bar_and_none_has_no_estimate():
    assert estimate(scores([3], [2])).interval() is None
    assert estimate(scores([], [])) is None


def test_differences_pair_by_document_and_not_by_place():
    paired = differences(scores([5, 7, 9], [1, 2, 3], [4, 0, 2]), scores([1, 8], [2, 1], [0, 4]))
    assert [list(paired.document), list(paired.nats), list(paired.targets)] == [
        [0, 4],
        [6, -3],
        [2, 1],
    ]


def simulated_change(rng, count, change, skewed=False):
    """Documents of uneven length and difficulty, whose true change per target is `change`."""
    lengths = 1 + rng.lognormal(5, 1, count) if skewed else rng.integers(50, 500, count)
    targets = lengths.astype(int)
    before = targets * rng.normal(3, 0.7, count)
    after = before + targets * rng.normal(change, 0.05, count)
    return estimate(differences(scores(after, targets), scores(before, targets)))


def coverage(estimates, truth):
    return np.mean([low <= truth <= high for low, high in (e.interval() for e in estimates)])


@pytest.mark.parametrize(("count", "least"), [(5, 0.92), (30, 0.935), (200, 0.935)])
def test_intervals_cover_the_true_change_about_95_times_in_100(count, least):
    rng = np.random.default_rng(count)
    assert least < coverage([simulated_change(rng, count, 0.02) for _ in range(2000)], 0.02) < 0.965


def test_a_few_very_long_documents_cost_some_coverage():
    rng = np.random.default_rng(0)
    found = coverage([simulated_change(rng, 30, 0.02, skewed=True) for _ in range(2000)], 0.02)
    assert 0.88 < found < 0.93


def test_a_groups_interval_covers_the_average_of_unequal_sets():
    rng = np.random.default_rng(0)
    pairs = [[simulated_change(rng, 8, 0.1), simulated_change(rng, 60, -0.3)] for _ in range(2000)]
    assert 0.925 < coverage([weighted_average(pair, [1, 1]) for pair in pairs], -0.1) < 0.965


@pytest.mark.parametrize(
    ("average", "loss", "stderr"), [("macro", 2.0, 0.25), ("micro", 2.5, math.hypot(0.075, 0.3))]
)
def test_a_group_weighs_sets_equally_or_by_tokens(average, loss, stderr):
    counts = {"documents": 4, "whole_documents": 4, "paired_documents": 4, "delta_stderr": 0.1}
    members = [
        counts | {"loss": 1.0, "stderr": 0.3, "tokens": 2, "delta": 0.5},
        counts | {"loss": 3.0, "stderr": 0.4, "tokens": 6, "delta": None},
    ]
    fields = group_fields(members, average)
    assert (fields["loss"], fields["stderr"]) == pytest.approx((loss, stderr))
    assert (fields["tokens"], fields["documents"], fields["delta"]) == (8, 8, None)
