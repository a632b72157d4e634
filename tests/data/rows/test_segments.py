from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.data.rows.blend import TrainingRows
from heldout.data.rows.loader import LocalBatches
from heldout.data.rows.segments import Blend, Segment
from tests.data.helpers import corpus_of

WEIGHTS = st.fixed_dictionaries({name: st.sampled_from([0, 0.03, 0.5, 1, 7]) for name in "abc"})
STAGES = st.lists(
    st.tuples(st.integers(1, 60), WEIGHTS.filter(lambda w: any(w.values()))), min_size=1, max_size=6
)


def blend_of(stages):
    blend, start = Blend(), 0
    for length, weights in stages:
        blend, start = blend.changed(start, weights), start + length
    return blend, start


@pytest.mark.slow
@given(stages=STAGES)
def test_each_source_gives_its_own_rows_in_order_whatever_the_weights_do(stages):
    blend, total = blend_of(stages)
    stored = Blend(Segment.model_validate_json(s.model_dump_json()) for s in blend.segments)
    turns, seen = [stored[i] for i in reversed(range(total))][::-1], Counter()
    for i, (name, row) in enumerate(turns):
        assert blend.samples(i) == seen
        assert row == seen[name]
        seen[name] += 1


@given(stages=STAGES)
def test_each_segment_is_within_two_rows_of_its_weights(stages):
    blend, start = blend_of(stages)[0], 0
    for length, weights in stages:
        counts = Counter(blend[i][0] for i in range(start, start + length))
        for name, weight in weights.items():
            assert abs(counts[name] - length * weight / sum(weights.values())) < 2
            assert weight or not counts[name]
        start += length


@pytest.mark.slow
def test_a_small_source_gets_its_share_of_many_short_segments():
    blend, total = blend_of([(10, {"a": 1, "b": 0.02 + k % 7 / 1e4}) for k in range(2000)])
    assert 330 < blend.samples(total)["b"] < 470  # 398 by its weights


def test_the_same_shares_begin_no_segment_and_an_unused_segment_is_replaced():
    blend = Blend().changed(0, {"a": 7, "b": 3})
    assert blend.changed(20, {"a": 0.7, "b": 0.3, "c": 0}) is blend
    assert [s.weights for s in blend.changed(0, {"a": 1}).segments] == [{"a": 1}]


def test_rows_until_a_count_follow_the_recipes_weights_and_not_the_steered_ones():
    blend = Blend().changed(0, {"a": 1}).changed(10, {"a": 3, "b": 1}, {"a": 1, "b": 9})
    blend = blend.changed(50, {"a": 1, "b": 1}).changed(70, {"a": 1})
    ends = [blend.rows_until("b", Fraction(count)) for count in (5, 10, 15, 20, 21)]
    assert ends == [30, 50, 60, 70, None]


def test_batches_that_were_read_ahead_do_not_keep_an_old_weight(tmp_path):
    corpora = {name: corpus_of(tmp_path, [name * 7] * 4) for name in "az"}
    rows = TrainingRows(corpora, {"a": 1, "z": 0}, seq_len=8, seed=0, mask_documents=True)
    batches, seen = LocalBatches(rows, 0, [2], 0), ""
    for step, name in enumerate("aazazzzzza"):
        rows = rows.blended(rows.blend.changed(2 * step, {name: 1}))
        seen += "".join(map(chr, batches.take(rows).batch.targets[:, 0]))
    assert seen == "aaaazzaazzzzzzzzzzaa"
