import json
import random
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

from heldout.checkpointing.errors import CheckpointError
from heldout.checkpointing.tagged import dumps, loads

atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = atoms | st.tuples(atoms, atoms)
values = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(values)
def test_nested_values_come_back_with_their_types_through_strict_json(value):
    json.loads(dumps(value), parse_constant=pytest.fail)
    assert repr(loads(dumps(value))) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {"tuple": [1], "bytes": "AA=="},
        {1: "a", "1": "b", (1,): -0.0, frozenset([2]): {3}},
        OrderedDict(b=1, a=2),
        deque([1, (2,)], maxlen=5),
        random.Random(0).getstate(),
        np.random.default_rng(0).bit_generator.state,
        [np.float64(0.1), np.int8(-3), np.bool_(True), np.str_("é"), np.array(3)],
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        torch.arange(6, dtype=torch.bfloat16).view(2, 3).T,
        [torch.tensor(7), torch.zeros(0, 2), torch.tensor([True])],
    ],
    ids=lambda value: type(value).__name__,
)
def test_containers_and_arrays_come_back_as_they_were(value):
    assert repr(loads(dumps(value))) == repr(value)


@pytest.mark.parametrize("value", [object(), defaultdict(list), np.array([None]), range(3)])
def test_anything_else_is_refused_with_its_place(value):
    with pytest.raises(CheckpointError, match=r"state\['buffer'\]\[1\] has type .*may hold only"):
        dumps({"buffer": [0, value]})


def test_a_shuffled_loader_goes_on_from_its_stored_state():
    def loader(seed):
        generator = torch.Generator().manual_seed(seed)
        return StatefulDataLoader(range(20), shuffle=True, generator=generator)

    first, second = loader(0), loader(1)
    batches = iter(first)
    for _ in range(7):
        next(batches)
    second.load_state_dict(loads(dumps(first.state_dict())))
    rest = [next(batches).item() for _ in range(13)]
    assert [batch.item() for batch in second] == rest
