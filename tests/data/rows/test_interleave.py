from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.data.rows.interleave import Interleaving

WEIGHTS = st.lists(st.integers(1, 9) | st.integers(1, 3000), min_size=1, max_size=12)


@pytest.mark.slow
@given(WEIGHTS)
def test_every_prefix_is_within_one_sample_and_seeking_agrees_with_walking(weights):
    fractions, total = [Fraction(weight) for weight in weights], sum(weights)
    walked, counts = Interleaving(fractions), [0] * len(weights)
    for i in range(4200):
        if i % 1030 == 0:
            assert Interleaving(fractions).counts(i) == counts
        source, earlier = walked[i]
        assert earlier == counts[source]
        counts[source] += 1
        for count, weight in zip(counts, weights, strict=True):
            assert abs(count * total - weight * (i + 1)) < total


@pytest.mark.timeout(20)
def test_many_sources_a_trillion_samples_in_need_no_replay():
    weights = [Fraction(k**0.5) for k in range(1, 301)]
    count, total = 10**12 + 7, sum(weights)
    counts = Interleaving(weights).counts(count)
    assert sum(counts) == count
    assert all(abs(n - count * w / total) < 1 for n, w in zip(counts, weights, strict=True))
