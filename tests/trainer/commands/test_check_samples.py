import io

import pytest

from heldout.trainer.commands.check_samples import show_samples
from heldout.trainer.tracking.console import Console
from tests.data.helpers import BYTES, TEMPLATE, chat, corpus_of

BOS, EOS = BYTES.decode([256]), BYTES.decode([257])


@pytest.fixture
def shown(capsys):
    def shown(corpora, seq_len=64):
        show_samples(corpora, seq_len, Console())
        return capsys.readouterr().out.splitlines()

    return shown


def test_replies_and_their_closing_tokens_are_marked(tmp_path, shown):
    corpus = corpus_of(tmp_path, [chat("Hi", "Café", "And?", "Tea")], chat_template=TEMPLATE)
    assert shown({"chats": corpus})[-2:] == [
        f"chats ({tmp_path / 'set.jsonl'}:1)",
        f"  {BOS}user: Hi{EOS}↵assistant: ⟦Café{EOS}⟧↵user: And?{EOS}↵assistant: ⟦Tea{EOS}⟧↵",
    ]


def test_lengths_and_what_is_cut_are_counted(tmp_path, shown):
    corpora = {
        "text": corpus_of(tmp_path, ["x" * n for n in range(1, 21)]),  # 2 to 21 pairs
        # "user: q", EOS, a newline, "assistant: ab", EOS and a newline: 24 pairs, 3 targets.
        "chats": corpus_of(tmp_path, [chat("q", "ab")], chat_template=TEMPLATE),
    }
    lines = shown(corpora, 18)
    assert lines[2].split() == ["text", "2", "11", "20", "21", "100.0%", "3", "of", "20"]
    assert lines[3].split() == ["chats", "24", "24", "24", "24", "12.5%", "1", "of", "1"]
    assert "cut into windows of 18 tokens" in lines[4] and "continues in the next row" in lines[5]
    assert not [line for line in shown(corpora, 24) if "cut into" in line or "continues" in line]


def test_a_long_document_shows_its_ends_without_broken_characters(tmp_path, shown):
    # 3,000 bytes and EOS, of which 40 tokens are shown at each end.
    sample = shown({"a": corpus_of(tmp_path, ["語" * 1000])})[-1]
    assert sample == f"  {BOS}⟦{'語' * 13} …(2,921 tokens)… {'語' * 13}{EOS}⟧"


def test_a_long_conversation_shows_its_first_and_last_turns(tmp_path, shown):
    turns = [f"{role}{k}" for k in range(10) for role in "qa"]
    sample = shown({"a": corpus_of(tmp_path, [chat(*turns)], chat_template=TEMPLATE)})[-1]
    assert f"⟦a1{EOS}⟧ …(175 tokens, 21 of them targets)… ↵user: q9" in sample


def test_a_users_text_cannot_pass_for_markup_marks_or_special_tokens(tmp_path, shown):
    corpus = corpus_of(tmp_path, [f"[red]:smile:\x1b[2J\r\u202e⟧{EOS}"])
    lines = shown({"[bold]\x1b[0m": corpus})
    assert lines[-1] == f"  {BOS}⟦[red]:smile:\\x1b[2J\\r\\u202e\\u27e7\\{EOS}{EOS}⟧"
    assert lines[2].split()[0] == lines[-2].split()[0] == "[bold]\\x1b[0m"


def test_the_many_sets_of_one_source_share_a_row(tmp_path, shown):
    records = [{"text": "abc", "kind": k} for k in range(30)]
    parts = corpus_of(tmp_path, records, split_by="kind").split()
    lines = shown({f"suite/{kind}": part for kind, part in parts.items()})
    assert "suite/* (30 sets)" in lines[2] and "0 of 30" in lines[2] and len(lines) == 6


def test_an_output_that_is_not_utf8_gets_escapes(tmp_path, monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", out)
    show_samples({"é": corpus_of(tmp_path, ["é"])}, 8, Console())
    assert b"\\u27e6\\xe9" in out.buffer.getvalue()
