import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.data.errors import DataError
from heldout.data.rows.blend import TrainingRows
from heldout.data.rows.row import NO_TARGET
from tests.data.helpers import BOS, EOS, TEMPLATE, chat, corpus_of, tokens_of
from tests.data.rows.test_packing import TEXTS, segments


def training(corpora, weights=None, *, seq_len=8, seed=0, mask_documents=True):
    corpora = corpora if isinstance(corpora, dict) else {"train": corpora}
    weights = weights or dict.fromkeys(corpora)
    return TrainingRows(corpora, weights, seq_len=seq_len, seed=seed, mask_documents=mask_documents)


def targets(rows, indices):
    return [rows[i].targets.tolist() for i in indices]


@given(texts=TEXTS, seq_len=st.integers(1, 40), seed=st.integers(0, 9))
def test_each_epoch_has_every_target_exactly_once(tmp_path_factory, texts, seq_len, seed):
    rows = training(corpus_of(tmp_path_factory.mktemp("set"), texts), seq_len=seq_len, seed=seed)
    size = sum(len(text.encode()) + 1 for text in texts)
    inputs, outputs, ids = [], [], []
    for i in range(3 * size // seq_len + 1):
        row = rows[i]
        inputs += row.inputs.tolist()
        outputs += row.targets.tolist()
        ids += row.document_ids.tolist()
        assert (row.positions == 0).tolist() == [True, *(row.inputs[1:] == BOS)]
    for epoch in (slice(k * size, (k + 1) * size) for k in range(3)):
        order = list(dict.fromkeys(ids[epoch]))
        assert sorted(order) == list(range(len(texts)))
        assert inputs[epoch] == [token for k in order for token in (BOS, *texts[k].encode())]
        assert outputs[epoch] == [token for k in order for token in (*texts[k].encode(), EOS)]


def test_a_row_depends_on_the_seed_and_its_index_alone(tmp_path):
    corpus = corpus_of(tmp_path, [f"{k:03}" for k in range(20)])  # 10 rows to an epoch
    whole = targets(training(corpus), range(40))
    assert targets(training(corpus), range(39, 12, -1)) == whole[:12:-1]
    assert whole[:10] != whole[10:20]
    assert whole != targets(training(corpus, seed=1), range(40))


def test_without_masking_positions_run_through_the_row(tmp_path):
    corpus = corpus_of(tmp_path, ["ab", "cd"])
    assert training(corpus)[0].positions.tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert training(corpus, mask_documents=False)[0].positions.tolist() == list(range(8))


@pytest.fixture
def two(tmp_path):
    return {"z": corpus_of(tmp_path, ["z" * 7] * 2), "a": corpus_of(tmp_path, ["a" * 7] * 6)}


def test_a_blend_counts_the_rows_that_it_really_gives(two):
    rows = training(two, {"z": 0.7, "a": 0.3})
    seen = [chr(rows[i].targets[0]) for i in range(50)]
    assert [rows.blend[i][0] for i in range(50)] == seen
    for count in range(51):
        assert rows.samples(count) == {name: seen[:count].count(name) for name in "za"}
    assert rows.epochs(10) == {"z": 3.5, "a": 0.5}
    assert rows.samples(100_000_000) == {"z": 70_000_000, "a": 30_000_000}


def test_without_weights_sources_finish_their_epochs_together(two):
    assert training(two).epochs(16) == {"z": 2.0, "a": 2.0}


def test_reordering_or_rescaling_a_blend_changes_nothing(two):
    rows = training(two, {"z": 0.7, "a": 0.3})
    same = training(dict(reversed(two.items())), {"z": 7, "a": 3})
    assert targets(same, range(20)) == targets(rows, range(20))


@pytest.mark.slow
@given(sizes=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 40)), min_size=1, max_size=8))
def test_each_epoch_of_chats_has_every_reply_once_and_cuts_none_that_fits(tmp_path_factory, sizes):
    records = [chat("q" * asked, chr(65 + k) * said) for k, (asked, said) in enumerate(sizes)]
    corpus = corpus_of(tmp_path_factory.mktemp("set"), records, chat_template=TEMPLATE)
    rows, tokens = training(corpus, seq_len=64), tokens_of(corpus)
    each = round(1 / rows.epochs(1)["train"])
    expected = [token for k, (_, said) in enumerate(sizes) for token in [65 + k] * said + [EOS]]
    for epoch in range(2):
        found = [s for i in range(each) for s in segments(rows[epoch * each + i])]
        scored = [target for *_, part in found for target in part if target != NO_TARGET]
        assert sorted(scored) == sorted(expected)
        for document, inputs, part in found:
            assert len(tokens[document]) > 65 or inputs == tokens[document][:-1]
            assert set(part) != {NO_TARGET}


def test_chats_meet_other_chats_each_epoch(tmp_path):
    records = [chat("q", f"{k:02}") for k in range(20)]
    rows = training(corpus_of(tmp_path, records, chat_template=TEMPLATE), seq_len=50)
    together = [frozenset(document for document, *_ in segments(rows[i])) for i in range(20)]
    assert {len(pair) for pair in together} == {2}
    assert set(together[:10]) != set(together[10:])


def test_training_on_chats_without_replies_is_refused(tmp_path):
    with pytest.raises(DataError, match="no conversation has an assistant reply"):
        training(corpus_of(tmp_path, [chat("hello?")], chat_template=TEMPLATE))
