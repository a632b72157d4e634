import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from heldout.data.rows.best_fit import best_fit, rows_needed
from heldout.data.rows.packing import ValidationRows
from heldout.data.rows.row import NO_DOCUMENT, NO_TARGET
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import BOS, EOS, TEMPLATE, chat, corpus_of

TEXTS = st.lists(st.text("abcé", min_size=1, max_size=30), min_size=1, max_size=12)


def segments(row):
    """(document, inputs, targets) for each stretch that attention treats as one."""
    for part in np.split(np.arange(len(row.inputs)), np.flatnonzero(row.positions == 0)[1:]):
        assert row.positions[part].tolist() == list(range(len(part)))
        (document,) = set(row.document_ids[part].tolist())
        if document != NO_DOCUMENT:
            yield document, row.inputs[part].tolist(), row.targets[part].tolist()


@given(texts=TEXTS, seq_len=st.integers(1, 24), pack=st.booleans())
def test_every_window_is_in_exactly_one_row(tmp_path_factory, texts, seq_len, pack):
    expected = []
    for document, text in enumerate(texts):
        tokens = [BOS, *text.encode(), EOS]
        for at in range(0, len(tokens) - 1, seq_len):
            window = tokens[at : at + seq_len + 1]
            expected.append((document, window[:-1], window[1:]))
    corpus = corpus_of(tmp_path_factory.mktemp("set"), texts)
    rows = list(ValidationRows(corpus, seq_len, pack=pack))
    assert sorted(segment for row in rows for segment in segments(row)) == sorted(expected)
    assert pack or len(rows) == len(expected)
    for row in rows:
        assert {len(field) for field in row[:5]} == {seq_len}
        assert (row.is_text == ((row.targets != NO_TARGET) & (row.targets != EOS))).all()


def test_padding_that_equals_eos_hides_no_target(tmp_path):
    corpus = corpus_of(tmp_path, ["ab"], load_tokenizer("bytes", bos_id=BOS, eos_id=0))
    (row,) = ValidationRows(corpus, 5)
    assert row.inputs.tolist() == [BOS, 97, 98, 0, 0]
    assert row.targets.tolist() == [97, 98, 0, NO_TARGET, NO_TARGET]
    assert row.positions.tolist() == [0, 1, 2, 0, 1]
    assert row.document_ids.tolist() == [0, 0, 0, NO_DOCUMENT, NO_DOCUMENT]
    assert row.is_text.tolist() == [True, True, False, False, False]


@given(st.lists(st.integers(1, 12), max_size=80))
def test_best_fit_places_items_as_if_one_by_one(sizes):
    rooms, touched, expected = [], [], [0] * len(sizes)
    for turn, item in enumerate(sorted(range(len(sizes)), key=lambda k: -sizes[k])):
        fitting = [row for row, room in enumerate(rooms) if room >= sizes[item]]
        row = min(fitting, key=lambda row: (rooms[row], -touched[row]), default=len(rooms))
        if not fitting:
            rooms.append(12)
            touched.append(0)
        rooms[row], touched[row], expected[item] = rooms[row] - sizes[item], turn, row
    assert best_fit(np.array(sizes, int), 12).tolist() == expected
    assert rows_needed(np.bincount(np.array(sizes, int)), 12) == len(rooms)


def test_best_fit_takes_the_fullest_row_with_room():
    # 8 and 6 open rows, 3 fits only beside 6, and then 1 fills that row, not the first.
    assert best_fit(np.array([1, 6, 8, 3]), 10).tolist() == [1, 1, 0, 1]


def test_rows_are_full_and_the_first_ones_are_a_fair_sample(tmp_path):
    draw = random.Random(0)
    lengths = sorted(int(draw.lognormvariate(4, 0.8)) + 1 for _ in range(5000))
    rows = ValidationRows(corpus_of(tmp_path, ["x" * n for n in lengths]), 256)
    assert (sum(lengths) + len(lengths)) / (len(rows) * 256) > 0.99
    first = {document for i in range(len(rows) // 4) for document, *_ in segments(rows[i])}
    assert 0.85 < np.mean([lengths[document] for document in first]) / np.mean(lengths) < 1.15


def test_a_long_documents_windows_stay_together(tmp_path):
    rows = ValidationRows(corpus_of(tmp_path, ["x" * 35, "y" * 2] * 20), 10)
    for document in range(0, 40, 2):
        at = [i for i, row in enumerate(rows) if document in row.document_ids]
        assert at == list(range(at[0], at[0] + 4))


def test_a_conversation_that_does_not_fit_is_cut_and_counted(tmp_path, caplog):
    corpus = corpus_of(tmp_path, [chat("a", "b"), chat("a", "c" * 50)], chat_template=TEMPLATE)
    rows = ValidationRows(corpus, 32, label="validation.sets.chat")
    assert sum((row.targets != NO_TARGET).sum() for row in rows) == 2 + 51
    assert "validation.sets.chat: 1 of 2 conversations do not fit seq_len 32" in caplog.text
