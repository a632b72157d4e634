"""Who writes and who reads which block, worked out for many ranks in one process."""

import random
from itertools import pairwise, product

import numpy as np
import pytest

from heldout.checkpointing.errors import CheckpointError
from heldout.checkpointing.index import Chunk, Entry, LocalBlock
from heldout.checkpointing.index_file import dump_index, parse_index
from heldout.checkpointing.load_plan import plan_load
from heldout.checkpointing.save_plan import inventory, plan_save


def block(offsets, sizes, shape=(4,)):
    return LocalBlock(shape, "F32", "sharded", offsets, sizes)


def uneven_blocks(rng, shape):
    """A grid with random cuts. Where two cuts fall together, blocks are empty."""
    cuts = [[0, *sorted(rng.choices(range(n + 1), k=rng.randrange(3))), n] for n in shape]
    return [
        block(tuple(a for a, _ in spans), tuple(b - a for a, b in spans), shape)
        for spans in product(*map(pairwise, cuts))
    ]


def random_layout(rng, shapes, ranks=30):
    """What each rank holds. Tensors of one shape are cut in one of two ways, with replicas."""
    ways = {shape: [uneven_blocks(rng, shape) for _ in range(2)] for shape in shapes.values()}
    cuts = {key: rng.choice(ways[shape]) for key, shape in shapes.items()}
    return [{key: cut[rank % len(cut)] for key, cut in cuts.items()} for rank in range(ranks)]


def part(array, offsets, sizes):
    return array[(*(slice(a, a + n) for a, n in zip(offsets, sizes, strict=True)), ...)]


@pytest.mark.parametrize("seed", range(25))
def test_any_uneven_layout_is_stored_once_and_read_into_any_other(seed):
    rng = random.Random(seed)
    kinds = [tuple(rng.choices(range(1, 8), k=ndim)) for ndim in (0, 1, 2, 2, 3)]
    shapes = {f"w{i}": shape for i, shape in enumerate([*kinds, (0, 3)] * 3)}
    values = np.random.default_rng(seed)
    whole = {key: values.random(shape) for key, shape in shapes.items()}
    savers = random_layout(rng, shapes)
    index, keys_to_write = plan_save([inventory(held) for held in savers])
    files = [
        {key: part(whole[key], held[key].offsets, held[key].sizes) for key in keys}
        for held, keys in zip(savers, keys_to_write, strict=True)
    ]
    stored = sum(array.size for file in files for array in file.values())
    assert stored == sum(array.size for array in whole.values())

    index = parse_index(dump_index(index))
    for held in random_layout(rng, shapes):
        loaded = {key: np.zeros(mine.sizes) for key, mine in held.items()}
        for rank, reads in plan_load(index, held).items():
            for key, read in reads.items():
                target = part(loaded[key], read.target, read.sizes)
                target += part(files[rank][key], read.source, read.sizes)
        for key, mine in held.items():
            assert loaded[key].tolist() == part(whole[key], mine.offsets, mine.sizes).tolist()


def test_of_the_ranks_that_hold_a_block_the_least_busy_writes_it():
    large, small = block((0,), (4,)), block((0,), (1,), shape=(1,))
    held = {"d": large, "c": small, "b": small, "a": large}
    assert plan_save([inventory(held)] * 2)[1] == [["a"], ["b", "c", "d"]]


def test_shards_that_leave_a_gap_are_not_saved():
    with pytest.raises(CheckpointError, match="shards of w do not add up"):
        plan_save([{block((0,), (2,)): ["w"]}, {block((2,), (1,)): ["w"]}])


@pytest.mark.parametrize(
    "spans",
    [
        [(0, 2)],
        [(0, 2), (0, 2)],
        [(0, 3), (2, 1)],
        [(0, 4), (1, 1)],
        [(0, 2), (4, -2)],
        [(0, 2), (10**30, 2)],
    ],
)
def test_chunks_that_do_not_fill_a_block_exactly_are_not_loaded(spans):
    chunks = [Chunk(rank, (0, start), (3, size)) for rank, (start, size) in enumerate(spans)]
    with pytest.raises(CheckpointError, match="only part of w"):
        plan_load({"w": Entry((3, 4), "F32", chunks)}, {"w": block((0, 0), (3, 4), (3, 4))})


def test_two_chunks_of_a_tensor_in_one_file_are_not_loaded():
    entry = Entry((4,), "F32", [Chunk(0, (0,), (2,)), Chunk(0, (2,), (2,))])
    with pytest.raises(CheckpointError, match="only part of w"):
        plan_load({"w": entry}, {"w": block((0,), (4,))})
