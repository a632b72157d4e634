import pickle

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from heldout.data.errors import DataError
from heldout.data.rows.batch import Batch

from .test_synced_loader import restored, synced

IMAGE = 9
# Row 0 has two images of 4 and 8 patches, row 1 has none, and row 2 has one of 4.
TOKENS = torch.tensor([[1, 9, 2, 9, 9, 3], [1, 2, 3, 4, 5, 6], [1, 2, 9, 3, 4, 5]])
QWEN = {
    "input_ids": TOKENS,
    "pixel_values": torch.arange(16.0)[:, None],
    "image_grid_thw": torch.tensor([[1, 2, 2], [1, 2, 4], [1, 2, 2]]),
}
MARKED = QWEN | {"mm_token_type_ids": (TOKENS == IMAGE).long()}


def listed(batch, *names):
    return {name: value.tolist() for name, value in batch.further(names or None).items()}


def patches(batch):
    return batch.further().get("pixel_values", torch.zeros(0)).flatten().tolist()


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks"])
def test_a_mask_of_replies_is_applied_to_the_targets(key):
    batch = Batch.of({"input_ids": [[5, 6, 7, 8]], key: [[0.0, 0.0, 1.0, 1.0]]})
    assert (batch.targets.tolist(), batch.extra_names()) == ([[-100, 7, 8]], set())
    shifted = Batch.of({"inputs": [[5, 6, 7]], "targets": [[6, 7, 8]], key: [[0, 1, 1]]})
    assert shifted.targets.tolist() == [[-100, 7, 8]]


def test_all_padding_belongs_to_no_document():
    batch = Batch.of({"input_ids": [[5, 6, 0, 0]], "attention_mask": [[1, 1, 0, 0]]})
    assert batch.document_ids.tolist() == [[0, 0, -1]]
    packed = Batch.of({"input_ids": [[5, 6, 7, 8, 9, 3]], "position_ids": [[0, 1, 0, 1, 2, 3]]})
    assert packed.unpacked()[0].document_ids.tolist() == [[0, 0, -1], [1, 1, 1]]


@pytest.mark.parametrize("batch", [Batch.of(MARKED), Batch.of(QWEN, IMAGE)])
def test_flattened_patches_go_with_the_rows_that_hold_their_tokens(batch):
    assert [patches(batch[i : i + 1]) for i in range(3)] == [[*range(12)], [], [12, 13, 14, 15]]
    swapped = Batch.of(Batch.concatenate([batch[2:], batch[:2]]))
    assert patches(swapped) == [12, 13, 14, 15, *range(12)]
    assert swapped.further()["image_grid_thw"].prod(1).tolist() == [4, 4, 8]


def test_images_with_nothing_between_them_are_told_apart():
    tokens = [[9, 9, 9, 9, 1], [1, 2, 3, 4, 5], [1, 9, 9, 2, 3]]
    batch = Batch.of({"input_ids": tokens, "pixel_values": torch.arange(3.0)}, IMAGE)
    assert [patches(batch[i : i + 1]) for i in range(3)] == [[0, 1], [], [2]]


def test_images_of_unknown_rows_are_refused_only_when_divided_and_taken():
    batch = Batch.of(QWEN | {"weight": [1, 2, 3]})
    assert patches(batch.padded(4, 8)) == [*range(16)]
    assert listed(batch[1:], "weight") == {"weight": [2, 3]}
    with pytest.raises(DataError, match=r"takes a batch's pixel_values, but .* one row at a time"):
        batch[1:].further({"pixel_values"})


def test_values_for_each_token_or_row_are_shifted_and_padded_like_the_inputs():
    first = Batch.of({"input_ids": [[5, 6, 7]], "kinds": [[1, 2, 3]], "weight": [0.5]})
    batch = Batch.concatenate([Batch.of(TOKENS[:1, :4]), first]).padded(3, 4).map(torch.clone)
    assert listed(batch) == {"kinds": [[0] * 4, [1, 2, 0, 0], [0] * 4], "weight": [0, 0.5, 0]}
    assert batch[:1].further() == {}


def test_unpacking_moves_extras_with_their_document_and_drops_those_of_no_target():
    tokens = torch.tensor([[9, 1, 9, 2, 3, 9, 4, 5]])
    value = {"input_ids": tokens, "position_ids": [[0, 1, 0, 1, 0, 1, 2, 3]], "weight": [7]}
    value |= {"token_type_ids": tokens == IMAGE, "pixel_values": torch.arange(3.0)}
    batch, _ = Batch.of(value | {"completion_mask": [[1, 1, 0, 0, 1, 1, 1, 1]]}).unpacked()
    assert batch.inputs.tolist() == [[9, 1, 0], [3, 9, 4]]
    marks = [[True, False, False], [False, True, False]]
    assert listed(batch) == {"weight": [7, 7], "token_type_ids": marks, "pixel_values": [0, 2]}


def test_images_of_different_sizes_are_padded_with_zeros():
    small, large = ({"input_ids": [[1, 2]], "pixel_values": torch.ones(1, n)} for n in (1, 3))
    batch = Batch.concatenate([Batch.of(small), Batch.of(large)])
    assert listed(batch) == {"pixel_values": [[1, 0, 0], [1, 1, 1]]}


def test_keys_that_no_model_takes_do_no_harm():
    odd = {"url": ["a", "b", "c"], "step": 3, "meta": {"a": 1}, 7: 7, "none": None, "big": 2**70}
    odd |= {"ragged": [[1], [2, 3]], "objects": np.array([{}, {}]), "shape": torch.ones(7, 2)}
    odd |= {"image_grid_thw": torch.ones(2), "pixel_values": torch.ones(0), "extras": [1, 2, 3]}
    batch = Batch.of({"input_ids": TOKENS} | odd)
    batch = pickle.loads(pickle.dumps(Batch.concatenate([batch[1:], batch[:1]]).padded(4, 9)))
    assert batch.further({"token_type_ids"}) == {}
    assert {"step", "ragged", "shape"} <= batch.extra_names() <= odd.keys() - {"url", "none"}
    with pytest.raises(DataError, match="step, but it is one number for the whole batch"):
        batch.further({"step"})


def test_a_loaders_extras_survive_regrouping_and_a_resume():
    def loader():
        return StatefulDataLoader([MARKED] * 3, batch_size=None)

    stream = synced(loader())
    stream.start_pass(seed=0)
    assert patches(stream.take(4).batch) == [*range(16), *range(12)]
    assert patches(restored(stream, loader()).take(4).batch) == [12, 13, 14, 15, *range(12)]
