import json
import os
from array import array

import pytest

from heldout.trainer.errors import RunError
from heldout.trainer.report import runs
from heldout.trainer.tracking import log_search, tail, thinning
from heldout.trainer.tracking.latest import last_records, latest_scores
from heldout.trainer.tracking.record import read_records
from heldout.trainer.tracking.set_aside import SetAside
from heldout.trainer.tracking.tail import LogTrim, open_to_append, records_at
from heldout.trainer.tracking.thinning import read_thinned
from heldout.trainer.validation.score_folder import ScoreFolder
from tests.trainer.tracking.records import blend, steps, train, validation


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(log_search, "_BLOCK_BYTES", 500)


def text(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def trim(run_dir, contents, step, keep=lambda record: True):
    """What stays in the log, and what is set aside."""
    (path := run_dir / "metrics.jsonl").write_bytes(contents)
    LogTrim(run_dir, step, lambda r: r["step"] <= step and keep(r)).apply(SetAside(run_dir, ""))
    aside = run_dir.glob("set-aside/*/metrics.jsonl")
    return path.read_bytes(), b"".join(part.read_bytes() for part in aside)


@pytest.mark.parametrize("step", [0, 1, 50, 99, 100])
def test_the_log_is_divided_at_the_checkpoint(tmp_path, step):
    expected = text(steps(0, step)), text(steps(step + 1, 100))
    assert trim(tmp_path, text(steps(0, 100)), step) == expected
    assert records_at(tmp_path, step) == steps(step, step)


def test_only_the_lines_near_the_checkpoint_are_parsed(tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(tail, "parse_record", lambda line: parsed.append(line) or json.loads(line))
    trim(tmp_path, text(steps(0, 2000)), 1000)
    assert {json.loads(line)["step"] for line in parsed} <= set(range(995, 1002))


def test_records_that_stay_after_one_that_goes_keep_their_order(tmp_path):
    gone = validation(50)[1]
    kept, aside = trim(tmp_path, text(steps(0, 51)), 50, lambda record: record != gone)
    assert (kept, aside) == (text(r for r in steps(0, 50) if r != gone), text([gone, train(51)]))


@pytest.mark.parametrize(
    "junk", [b'{"kind": "tr', bytes(3000), bytes(9) + b"0}\n", text([train(51)]) + b"oops\n"]
)
def test_what_a_crash_left_beyond_the_checkpoint_is_set_aside(tmp_path, junk):
    assert trim(tmp_path, text(steps(0, 50)) + junk, 50) == (text(steps(0, 50)), junk)


def test_damage_before_the_checkpoint_is_refused_by_its_line(tmp_path):
    contents = text(steps(0, 49)) + bytes(9) + b"\n" + text(steps(50, 51))
    with pytest.raises(RunError, match=rf"metrics\.jsonl:{len(steps(0, 49)) + 1}: "):
        trim(tmp_path, contents, 50)
    assert (tmp_path / "metrics.jsonl").read_bytes() == contents


def test_a_log_that_an_editor_saved_keeps_its_last_record(tmp_path):
    contents = b"\xef\xbb\xbf" + text(steps(0, 3)).replace(b"\n", b"\r\n\r\n").rstrip()
    assert trim(tmp_path, contents, 3) == (contents, b"")
    with open_to_append(tmp_path / "metrics.jsonl") as file:
        file.write(text(steps(4, 4)))
    assert read_records(tmp_path) == steps(0, 4)


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("step", [2, 4])
def test_a_linked_copy_of_the_log_is_left_alone(tmp_path, step, link):
    (other := tmp_path / "other").write_bytes(text(steps(0, 4)))
    link(other, tmp_path / "metrics.jsonl")
    trim(tmp_path, text(steps(0, 4)), step)
    with open_to_append(tmp_path / "metrics.jsonl") as file:
        file.write(text([train(5)]))
    assert read_records(tmp_path) == [*steps(0, step), train(5)]
    assert other.read_bytes() == text(steps(0, 4))


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_scorer_leaves_the_torn_line_in_a_linked_log(tmp_path, link):
    (other := tmp_path / "other").write_bytes(contents := text(validation(0)) + b'{"kind": "va')
    (folder := ScoreFolder(tmp_path)).path.mkdir()
    link(other, folder.path / "metrics.jsonl")
    folder.append(validation(2))
    assert read_records(folder.path) == [*validation(0), *validation(2)]
    assert other.read_bytes() == contents


def resume_and_log(run_dir, step):
    LogTrim(run_dir, step, lambda r: r["step"] <= step).apply(SetAside(run_dir, ""))
    with open_to_append(run_dir / "metrics.jsonl") as file:
        file.write(text([train(5)]))


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 4])
def test_a_read_only_log_in_a_writable_folder_is_resumed(disk, tmp_path, step):
    (path := tmp_path / "metrics.jsonl").write_bytes(text(steps(0, 4)))
    path.chmod(0o444)
    disk.run_ranks(1, resume_and_log, tmp_path, step)
    assert read_records(tmp_path) == [*steps(0, step), train(5)]


def test_a_line_that_is_finished_during_thinning_is_not_taken_for_damage(tmp_path, monkeypatch):
    line = text([train(1)])
    (path := tmp_path / "metrics.jsonl").write_bytes(line[:20])

    def finish_the_line(code):  # called once the first part has been read
        path.write_bytes(line)
        return array(code)

    monkeypatch.setattr(thinning, "array", finish_the_line)
    assert read_thinned(tmp_path) == [train(1)]


def test_the_latest_records_are_found_across_blocks(tmp_path):
    rare = validation(0)[0] | {"set": "rare" * 300}
    (tmp_path / "metrics.jsonl").write_bytes(text([rare, *steps(1, 60)]))
    assert last_records(tmp_path, 1000) == [rare, *steps(1, 60)][::-1]
    assert latest_scores(tmp_path, [rare["set"], "never"]) == [rare, *validation(60)]


def test_a_thinned_log_keeps_the_ends_of_each_curve_and_every_blend(tmp_path, monkeypatch):
    blends = [blend(step, web=1.0) for step in range(1, 1200)]
    rare = validation(701)[0] | {"set": "rare"}
    records = sorted([*steps(0, 2400), *blends, rare], key=lambda record: record["step"])
    (tmp_path / "metrics.jsonl").write_bytes(text(records) + b'{"kind": "train", "step": 2401, ')
    thinned = read_thinned(tmp_path)
    assert [r for r in thinned if r["kind"] == "blend"] == blends and rare in thinned
    for name, first, count in ((None, 1, 1000), ("c#", 0, 750)):  # 6,000 among eight kinds of line
        at = [r["step"] for r in thinned if r["kind"] != "blend" and r.get("set") == name]
        assert (len(at), at[0], at[-1]) == (count, first, 2400) and at == sorted(set(at))
    monkeypatch.setattr(runs, "LONG_LOG", 1000)
    assert [len(runs.Run(tmp_path, "", whole=w).train) for w in (False, True)] == [1000, 2400]
