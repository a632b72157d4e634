"""A dashboard's worker whose trainer was killed, and whose log the next job has taken over."""

import json
import pickle
import subprocess
import sys

import pytest

from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.mirror import MirrorSpec
from tests.trainer.tracking.records import train

pytestmark = pytest.mark.slow

# The next job writes the log just as the worker, which knows of the end by then, begins to read.
WORKER = """
import sys
from heldout.trainer.tracking.worker import Worker

class SlowTracker:
    location = None
    check = staticmethod(lambda spec: None)
    def __init__(self, spec):
        (spec.run_dir / "metrics.jsonl").write_text(sys.argv[1])
    def send(self, records):
        print(*(record["step"] for record in records), file=sys.stderr)
    def close(self, failed):
        print("closed", file=sys.stderr)

sys.modules["heldout.trainer.tracking.slow"] = sys.modules[__name__]
Worker().run()
"""


def lines(*steps):
    return "".join(json.dumps(train(step)) + "\n" for step in steps)


@pytest.mark.parametrize(
    ("next_log", "seen"),
    [(lines(1, 2, 3), "1 2 closed"), (lines(1) + lines(2)[9:], "1 closed")],
    ids=["longer", "in mid-line"],
)
def test_it_reads_no_further_than_its_own_job_wrote_and_closes(tmp_path, next_log, seen):
    (tmp_path / "metrics.jsonl").write_text(lines(1, 2))
    orders = pickle.dumps(MirrorSpec("slow", LoggingConfig(), "sync", tmp_path))
    command = [sys.executable, "-c", WORKER, next_log]
    done = subprocess.run(command, input=orders, capture_output=True, timeout=120)
    assert done.stderr.decode().split() == seen.split()
    assert (b"not a metrics record" in done.stdout) == (seen == "1 closed")
