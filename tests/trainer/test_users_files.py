"""`export`, `report` and `compare` replace nothing that they did not write."""

import errno
import os
import shutil
import stat
from contextlib import suppress

import pytest

from heldout.trainer.engine.backoff import Cap, CapFiles
from heldout.trainer.errors import RunError
from heldout.trainer.model.export_folder import new_folder
from tests.runs import tiny, train
from tests.trainer.command import heldout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(tiny(folder, training={"train_iters": 1}))
    return folder / "run"


def test_a_report_keeps_a_users_page_and_link_and_replaces_its_own(run, tmp_path, capfd):
    page = run / "report.html"
    page.write_text("<title>mine</title>")
    assert heldout("report", run) == 0
    assert "it is kept as report.html.rescued" in capfd.readouterr().err
    page.symlink_to(page.rename(tmp_path / "published.html"))
    assert (heldout("report", run), heldout("report", run)) == (0, 0)
    first, second = sorted(run.glob("report.html.*"))
    assert first.read_text() == "<title>mine</title>"
    assert second.readlink() == tmp_path / "published.html"


def test_compare_refuses_a_users_file_and_replaces_an_empty_one_or_its_own(run, tmp_path, capfd):
    page = tmp_path / ("p" * 255)
    page.write_text("mine")
    assert heldout("compare", run, run, "--page", page) == 1
    assert f"{page} is not a page that heldout wrote" in capfd.readouterr().err
    assert page.read_text() == "mine"
    page.write_text("")
    assert [heldout("compare", run, run, "--page", page) for _ in range(2)] == [0, 0]
    assert list(tmp_path.iterdir()) == [page] and "<html" in page.read_text()


def test_a_file_that_appears_in_the_target_during_an_export_is_kept(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    with pytest.raises(RunError, match=f"cannot export to {out}"), new_folder(out):
        (out / "notes").write_text("mine")
    assert sorted(tmp_path.rglob("*")) == [out, out / "notes"]


def test_a_second_export_to_one_folder_is_refused_and_leaves_the_first_whole(tmp_path):
    out = tmp_path / "out"
    with new_folder(out) as partial:
        (partial / "first").touch()
        with pytest.raises(RunError, match="another export is writing"), new_folder(out):
            pass
    assert list(out.iterdir()) == [out / "first"]


def test_what_a_killed_export_left_is_cleared_with_a_warning(tmp_path, caplog):
    (tmp_path / ".out.partial" / "half").mkdir(parents=True)
    with new_folder(tmp_path / "out"):
        pass
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"] and ".out.partial" in caplog.text


def test_a_new_cap_replaces_only_the_ranks_files_and_a_damaged_one_is_ignored(tmp_path):
    files, start = CapFiles("size", tmp_path), Cap("cpu", 8, tried=False)
    (tmp_path / "size-backup.json").write_text("mine")
    for rank, size in enumerate(['"x"', "0", "null"]):
        text = f'{{"setting": "cpu", "size": {size}, "tried": true}}'
        (tmp_path / f"size-{rank}.json").write_text(text)
    assert files.lowest(start) == start
    files.record(Cap("cpu", 4, tried=True), 0, replace_others=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["size-0.json", "size-backup.json"]


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSPC])
def test_an_export_needs_no_mount_that_can_sync_a_folder(tmp_path, monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    with suppress(RunError), new_folder(tmp_path / "out") as partial:
        (partial / "weights").touch()
    assert (tmp_path / "out" / "weights").exists() == (number != errno.ENOSPC)


@pytest.mark.parametrize(
    ("name", "shown"), [("a\u3000b\u200cc", "a\u3000b\u200cc"), ("a\x9bb", r"a\x9bb")]
)
def test_a_script_is_given_the_reports_real_path(run, tmp_path, capfd, name, shown):
    shutil.copytree(run, tmp_path / name)
    capfd.readouterr()
    assert heldout("report", tmp_path / name) == 0
    assert capfd.readouterr().out == f"{tmp_path / shown}/report.html\n"
