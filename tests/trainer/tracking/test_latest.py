import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.trainer.tracking import latest
from heldout.trainer.tracking.scores import read_scores, scores_folder

NAMES = ["a", "a/b", 'quote"', "é", '"set": "a"']


def score(step, name, **fields):
    return {"kind": "validation", "step": step, "set": name} | fields


def write(folder, records, torn=""):
    folder.mkdir(exist_ok=True)
    lines = "".join(json.dumps(record) + "\n" for record in records)
    (folder / "metrics.jsonl").write_text(lines + torn)
    return folder


def by_name(records):
    return {record["set"]: record for record in records if record["kind"] == "validation"}


@given(st.lists(st.sets(st.sampled_from(NAMES)), max_size=12), st.integers(0, 12))
def test_both_searches_find_what_reading_the_whole_log_does(tmp_path_factory, rounds, heartbeat):
    records = []
    for step, names in enumerate(rounds):
        records += [{"kind": "train", "step": step}, *(score(step, n) for n in sorted(names))]
        records.append({"kind": "steering", "step": step, "set": "a"})
    run_dir = write(tmp_path_factory.mktemp("run"), records, json.dumps(score(99, "a")))
    before = by_name(record for record in records if record["step"] < heartbeat)
    known = dict.fromkeys(NAMES) | {name: record["step"] for name, record in before.items()}

    assert by_name(latest.latest_scores(run_dir, NAMES)) == by_name(records)
    assert by_name(latest.scores_at(run_dir, known, heartbeat)) == by_name(records)
    assert latest.last_records(run_dir, 2) == records[:-3:-1]
    assert latest.last_records(run_dir, 99, "train") == [
        {"kind": "train", "step": step} for step in reversed(range(len(rounds)))
    ]


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(NAMES), st.sampled_from("xy"))))
def test_the_scorers_latest_records_are_the_last_that_still_hold(tmp_path_factory, scored):
    run_dir = tmp_path_factory.mktemp("run")
    records = [score(*key, fingerprint=text, loss=n) for n, (*key, text) in enumerate(scored)]
    write(scores_folder(run_dir), records)
    assert by_name(latest.latest_added_scores(run_dir)) == by_name(read_scores(run_dir))


@pytest.fixture
def lines_read(monkeypatch):
    lines, identity = [], latest._identity
    monkeypatch.setattr(latest, "_identity", lambda line: lines.append(line) or identity(line))
    return lines


def test_a_set_scored_long_ago_is_found_without_reading_the_rounds_since(tmp_path, lines_read):
    write(tmp_path, [score(0, "rare"), *(score(step, "often") for step in range(1000))])
    found = latest.scores_at(tmp_path, {"rare": 0, "often": 998, "never": None}, 999)
    assert by_name(found) == {"rare": score(0, "rare"), "often": score(999, "often")}
    assert len(lines_read) == 4


def test_the_backward_search_stops_once_it_has_every_set(tmp_path, lines_read):
    write(tmp_path, [score(step, name) for step in range(1000) for name in "ab"])
    assert latest.latest_scores(tmp_path, "b") == [score(999, "a"), score(999, "b")]
    assert len(lines_read) == 3
