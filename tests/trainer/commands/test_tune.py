import re
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from heldout.trainer import Recipe, RunError
from heldout.trainer.commands.tune import tune
from tests.ranks import run_ranks
from tests.runs import changed, records, tiny, train
from tests.trainer.engine.scarce import Limit

pytestmark = pytest.mark.slow


def tuned(values, limit):
    with limit.applied(), redirect_stdout(StringIO()) as output:
        tune(Recipe.model_validate(values))
    return output.getvalue()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_sizes_that_fit_are_timed_and_the_lines_to_keep_train(tmp_path, ranks):
    sizes = {"global_batch_size": ..., "per_device_batch_size": 2, "gradient_accumulation_steps": 2}
    values = tiny(tmp_path, training={**sizes, "train_iters": 1})
    output = run_ranks(ranks, tuned, values, Limit(training=3, rank=ranks - 1))[0]
    assert not Path(values["run_dir"]).exists()

    rows = re.findall(r"^ *(\w+) +(\d+) +([\d,]+) +([\d.]+) *$", output, re.MULTILINE)
    speeds = {(mode, int(size)): int(speed.replace(",", "")) for mode, size, speed, _ in rows}
    assert set(speeds) == {(m, size) for m in ("none", "selective", "full") for size in (2, 1)}
    assert all(float(memory) > 0 for *_, memory in rows)
    keep = YAML(typ="safe").load(output.partition("Keep these lines:")[2])
    choice = keep["training"]["activation_checkpointing"], keep["training"]["micro_batch_size"]
    assert speeds[choice] == max(speeds.values())

    train(changed(values, **keep), ranks)
    (record,) = records(values, "train")
    assert (record["consumed_samples"], record["micro_batch_size"]) == (4 * ranks, choice[1])


def test_tuning_says_so_when_nothing_fits(tmp_path):
    with pytest.raises(RunError, match="a micro-batch of 1 does not fit"):
        tuned(tiny(tmp_path), Limit(training=0))
