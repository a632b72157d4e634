import numpy as np
import pytest
import torch

from heldout.data.errors import DataError
from heldout.data.rows.batch import Batch

TOKENS = torch.tensor([[5, 6, 7, 8], [1, 2, 3, 4]])
INPUTS, TARGETS = TOKENS[:, :-1], TOKENS[:, 1:]
PACKED = {"input_ids": [[5, 6, 7, 8, 9, 3]], "position_ids": [[0, 1, 0, 1, 2, 3]]}


@pytest.mark.parametrize(
    "value",
    [
        TOKENS,
        TOKENS.numpy().astype(np.uint16),
        [TOKENS],
        (INPUTS, TARGETS),
        [INPUTS.int(), TARGETS.int()],
        {"input_ids": TOKENS.tolist(), "url": ["a", "b"]},
        {"input_ids": TOKENS, "labels": TOKENS, "position_ids": torch.arange(4)[None]},
        {"inputs": INPUTS, "targets": TARGETS},
        Batch.of(TOKENS),
    ],
)
def test_every_form_of_batch_gives_the_same_pairs(value):
    batch = Batch.of(value)
    assert batch.inputs.tolist() == [[5, 6, 7], [1, 2, 3]]
    assert batch.targets.tolist() == [[6, 7, 8], [2, 3, 4]]
    assert batch.positions.tolist() == [[0, 1, 2]] * 2
    assert {tensor.dtype for tensor in batch.tensors} == {torch.int64}


def test_masked_labels_and_padding_are_not_targets():
    labels, mask = [[-100, -100, 7, 8], [1, 2, 3, 4]], [[1, 1, 1, 1], [1, 1, 0, 0]]
    batch = Batch.of({"input_ids": TOKENS, "labels": labels, "attention_mask": mask})
    assert batch.targets.tolist() == [[-100, 7, 8], [2, -100, -100]]


def test_no_pair_spans_two_packed_documents():
    batch = Batch.of(PACKED)
    assert batch.targets.tolist() == [[6, -100, 8, 9, 3]]
    assert batch.document_ids.tolist() == [[0, 0, 1, 1, 1]]
    assert batch.offsets().tolist() == [0, 2, 5]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("text", "got str"),
        ({"tokens": TOKENS}, r"got \['tokens'\]"),
        ({"input_ids": INPUTS, "targets": TARGETS}, "a batch has input_ids"),
        ({"input_ids": TOKENS, "loss_mask": TOKENS}, "loss_mask"),
        ({"inputs": INPUTS, "targets": TARGETS, "attention_mask": INPUTS}, "a batch has"),
        (TOKENS[0], r"\[rows, tokens\]; got torch.int64 as \[4\]"),
        (TOKENS.float(), "got torch.float32"),
        ({"input_ids": [[1, 2], [3]]}, r"\[rows, tokens\]"),
        ({"input_ids": TOKENS, "labels": TARGETS}, "one shape"),
        ((INPUTS, TOKENS), "one shape"),
        ({"input_ids": [[0, 1, 2]], "attention_mask": [[0, 1, 1]]}, "padded on the right"),
    ],
)
def test_a_batch_that_could_be_misread_is_refused(value, message):
    with pytest.raises(DataError, match=message):
        Batch.of(value)


def test_padding_is_its_own_document_and_has_no_targets():
    batch = Batch.of(TOKENS[:1]).padded(2, 5)
    assert batch.targets.tolist() == [[6, 7, 8, -100, -100], [-100] * 5]
    assert batch.offsets().tolist() == [0, 3, 5, 10]


def test_unpacking_gives_each_document_a_row_and_finds_its_targets_again():
    batch, index = Batch.of(PACKED).unpacked()
    assert batch.targets.tolist() == [[6, -100, -100], [8, 9, 3]]
    assert (batch.inputs[0, 0].item(), batch.inputs[1].tolist()) == (5, [7, 8, 9])
    assert index.tolist() == [[0, -1, 3, 4, 5]]


def test_rows_of_one_document_need_no_unpacking():
    assert Batch.of(TOKENS).padded(3, 6).unpacked() is None
    assert Batch.empty(4).unpacked() is None
