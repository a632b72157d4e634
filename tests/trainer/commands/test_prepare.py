"""Several `heldout prepare` processes share a source's files."""

import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from heldout.data.rows import buckets
from heldout.data.tokens import corpus, store, tokenising
from tests.data.helpers import read, texts_of, write_jsonl
from tests.ranks import try_ranks
from tests.runs import save, texts, tiny, train
from tests.trainer.command import heldout

pytestmark = pytest.mark.slow

FILES = 12


def _prepare(recipe, log, as_torchrun, killed_at):
    """Notes each file that it finishes. Every process has begun one before any finishes."""
    finish, me, done = tokenising.Tokenising.finish, os.environ["RANK"], []
    if not as_torchrun:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")

    def noted(job):
        (log / f"began-{me}").touch()
        while len(list(log.glob("began-*"))) < 3:
            time.sleep(0.01)
        if me == "1" and len(done) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        finish(job)
        done.append(job)
        (log / f"done-{me}-{len(done)}").touch()

    with (
        patch.object(tokenising.Tokenising, "finish", noted),
        patch.object(tokenising, "_STEPS_IN_FLIGHT", 2),
    ):
        return heldout("prepare", recipe)


@pytest.mark.parametrize("killed_at", [None, 0])
@pytest.mark.parametrize("as_torchrun", [False, True])
def test_each_file_is_tokenised_once_even_if_a_process_is_killed(tmp_path, as_torchrun, killed_at):
    words = [f"text {k:02}" for k in range(FILES)]
    paths = [str(write_jsonl(tmp_path / f"{text}.jsonl", [text])) for text in words]
    values = tiny(tmp_path, data={"train": paths}, validation=...)
    (log := tmp_path / "log").mkdir()
    arguments = save(values, tmp_path / "recipe.yaml"), log, as_torchrun, killed_at
    outcomes = try_ranks(3, _prepare, *arguments, deadline=90)

    assert [o.value for o in outcomes] == [0, 0 if killed_at is None else None, 0]
    done = [path.name.split("-")[1] for path in log.glob("done-*")]
    assert len(done) == FILES and set(done) == set("012" if killed_at is None else "02")
    assert texts_of(read(paths, progress=pytest.fail)) == words
    assert not list(Path(os.environ["HELDOUT_CACHE"]).glob("drafts/*"))


def test_a_run_on_prepared_data_makes_no_pass_over_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_DOCUMENTS", 200)
    monkeypatch.setattr(corpus, "CHUNK", 200)
    monkeypatch.setattr(corpus, "_WORTH_REMEMBERING", 0)
    pairs = [{"prompt": f"{k}", "completion": text} for k, text in enumerate(texts(2000))]
    sources = {
        "text": {"path": str(write_jsonl(tmp_path / "text.jsonl", texts(2000))), "holdout": 4},
        "chat": {"path": str(write_jsonl(tmp_path / "chat.jsonl", pairs))},
    }
    values = tiny(tmp_path, data={"train": sources})
    assert heldout("prepare", save(values, tmp_path / "recipe.yaml")) == 0
    read_at_once, entries = [], store.TokenStore.entries

    def counted(self, documents):
        read_at_once.append(len(documents))
        return entries(self, documents)

    monkeypatch.setattr(store.TokenStore, "entries", counted)
    train(values)
    assert 200 < sum(read_at_once) < 700  # a bucket of each
