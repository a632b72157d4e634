from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.data.rows.batch import Batch
from heldout.data.rows.blend import TrainingRows
from heldout.data.rows.heaviest_batch import RowShapes, heaviest_batch
from heldout.data.rows.packing import ValidationRows
from tests.data.helpers import corpus_of, read, write_jsonl
from tests.runs import texts

SEQ_LEN = 24


def counted(rows):
    """Each row's documents and its longest, from the row itself."""
    found = []
    for row in rows:
        positions = row.positions[row.document_ids >= 0]
        found.append((int((positions == 0).sum()), int(positions.max()) + 1))
    return found


def pairs(shapes):
    return list(zip(shapes.documents.tolist(), shapes.longest.tolist(), strict=True))


@pytest.mark.parametrize("count", [1, 7, 60])  # the last runs over several epochs
def test_the_shapes_of_a_blends_rows_are_known_without_reading_them(tmp_path, count):
    chats = [{"prompt": text, "completion": "yes"} for text in texts(20, longest=12)]
    corpora = {
        "text": corpus_of(tmp_path, texts(15)),
        "chat": read(write_jsonl(tmp_path / "chat.jsonl", chats)),
    }
    rows = TrainingRows(corpora, {}, seq_len=SEQ_LEN, seed=1, mask_documents=True)
    real = counted(rows[i] for i in range(count))
    assert set(pairs(rows.shapes(count))) == set(real)


@pytest.mark.parametrize("pack", [False, True])
def test_the_shapes_of_a_sets_rows(tmp_path, pack):
    rows = ValidationRows(corpus_of(tmp_path, texts(30)), SEQ_LEN, pack=pack)
    assert pairs(rows.shapes()) == counted(rows[i] for i in range(len(rows)))


def tokens_run(batch):
    """By a model that is given one document to a row."""
    return (batch.unpacked() or [batch])[0].inputs.numel()


@given(
    st.lists(st.lists(st.integers(1, 8), min_size=1, max_size=3), min_size=3, max_size=6),
    st.integers(1, 3),
)
def test_no_choice_of_rows_is_heavier_than_the_heaviest_batch(lengths, count):
    shapes = RowShapes(*np.array([(len(row), max(row)) for row in lengths]).T)
    choices = list(combinations(lengths, count))
    most = max(sum(map(len, rows)) * max(map(max, rows)) for rows in choices)
    batch = heaviest_batch(shapes, count, SEQ_LEN, unpacked=True)
    assert batch.inputs.shape == (count, SEQ_LEN)
    assert tokens_run(batch) == max(most, count * SEQ_LEN)

    packed = heaviest_batch(shapes, count, SEQ_LEN, unpacked=False)
    documents = ((packed.positions == 0) & (packed.document_ids >= 0)).sum()
    assert documents == max(sum(map(len, rows)) for rows in choices)


def test_with_no_known_rows_the_batch_is_full_rows_of_one_document():
    batch = heaviest_batch(RowShapes.joined([]), 2, 4, unpacked=True)
    expected = Batch.of({"inputs": [[0] * 4] * 2, "targets": [[0] * 4] * 2})
    assert [t.tolist() for t in batch.tensors] == [t.tolist() for t in expected.tensors]
