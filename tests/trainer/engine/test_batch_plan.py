import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.trainer import RunError
from heldout.trainer.engine.batch_plan import BatchPlan, training_plan, validation_plan
from heldout.trainer.engine.config import BatchConfig
from heldout.trainer.parallel.layout import Layout

small = st.integers(1, 6)
batches = st.integers(1, 200)
plans = st.builds(BatchPlan, batches, small, st.integers(1, 40), st.just(True), small)


def plan_of(ranks, tp=1, **settings):
    return training_plan(BatchConfig(**settings), Layout(ranks, tp))


def passes_of(plan, samples):
    """For each pass, each replica's samples."""
    shares = [list(range(samples))[replica :: plan.replicas] for replica in range(plan.replicas)]
    sizes = [len(share) for share in shares]
    assert plan.sizes(samples) == sizes
    parts = [[share[part] for part in plan.split(sizes, r)] for r, share in enumerate(shares)]
    return list(zip(*parts, strict=True))


@given(plans)
def test_every_sample_is_run_once_in_order_and_no_pass_is_too_large(plan):
    passes = passes_of(plan, plan.global_batch_size)
    together = [sorted(sample for part in parts for sample in part) for parts in passes]
    assert [sample for found in together for sample in found] == list(range(plan.global_batch_size))
    assert max(map(len, together)) <= plan.forward_size
    assert max(len(part) for parts in passes for part in parts) <= plan.micro_batch_size


@given(plans, st.data())
def test_replicas_with_unequal_rows_make_the_same_number_of_passes(plan, data):
    sizes = [data.draw(st.integers(0, 30)) for _ in range(plan.replicas)]
    splits = [plan.split(sizes, replica) for replica in range(plan.replicas)]
    assert len({len(parts) for parts in splits}) == 1
    for size, parts in zip(sizes, splits, strict=True):
        assert [row for part in parts for row in range(size)[part]] == list(range(size))
        assert all(part.stop - part.start <= plan.micro_batch_size for part in parts)


@given(plans, batches)
def test_a_cap_is_kept_and_changes_no_share(plan, cap):
    capped = plan.capped(cap)
    assert 1 <= capped.micro_batch_size <= cap
    assert capped.sizes(capped.global_batch_size) == plan.sizes(plan.global_batch_size)


@given(batches, st.integers(2, 6), small, st.booleans())
def test_a_pipeline_gets_a_number_of_passes_that_its_schedule_takes(total, pp, size, interleaved):
    steps = BatchPlan(total, 1, size, False, pp, interleaved).micro_steps(total)
    assert steps >= pp and steps * size >= total
    assert not interleaved or steps % (steps // pp) == 0


def test_a_cap_splits_the_share_evenly():
    assert BatchPlan(128, 1, 128, True).capped(92).micro_batch_size == 64


@pytest.mark.parametrize(
    ("fraction", "steps", "total", "passes"),
    [(0.25, None, 4, 4), (0.5, None, 4, 2), (0.5, 3, 12, 6), (1, 2, 8, 2), (1.5, None, 6, 1)],
)
def test_a_fraction_sets_the_pass_and_drops_no_sample(fraction, steps, total, passes):
    plan = plan_of(4, per_device_batch_size=fraction, gradient_accumulation_steps=steps)
    assert (plan.global_batch_size, len(passes_of(plan, total))) == (total, passes)


def test_tensor_parallel_ranks_count_as_devices_and_leave_no_replica_idle():
    assert plan_of(4, per_device_batch_size=0.25).idle_replicas == 3
    assert plan_of(4, tp=4, per_device_batch_size=0.25).idle_replicas == 0


@pytest.mark.parametrize(("ranks", "fraction"), [(4, 0.3), (3, 0.1), (8, 125.06), (384, 0.334)])
def test_a_pass_of_part_of_a_sample_is_refused_with_values_that_work(ranks, fraction):
    with pytest.raises(RunError, match="not a whole number") as raised:
        plan_of(ranks, per_device_batch_size=fraction)
    for value in re.split(" or ", str(raised.value).partition("; use ")[2]):
        size = plan_of(ranks, per_device_batch_size=float(value)).forward_size
        assert abs(size - fraction * ranks) < 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "global_batch_size is required"),
        ({"micro_batch_size": 2, "per_device_batch_size": 1}, "contradicts"),
        ({"global_batch_size": 9, "gradient_accumulation_steps": 2}, "does not split"),
        (
            {"global_batch_size": 8, "micro_batch_size": 1, "gradient_accumulation_steps": 2},
            "is 8, but .* make 4",
        ),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(RunError, match=message):
        plan_of(2, **settings)


def test_validation_takes_fractions_under_its_own_key():
    assert validation_plan(8, "auto", 0.5, Layout(4)).forward_size == 2
    with pytest.raises(RunError, match=r"validation\.eval_per_device_batch_size 0\.3"):
        validation_plan(8, "auto", 0.3, Layout(4))
