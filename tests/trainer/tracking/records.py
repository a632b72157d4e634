"""A small run's records, and the points that every dashboard must show for them."""

import time

from heldout.trainer.tracking.log import RunLog

# Written out, because a key that changes would split the curves of a resumed run.
KEYS = {"wiki": "wiki", "c++": "c-cedb1bac", "c#": "c-951a4d36", "wiki (en)": "wiki_en-8370fdf8"}


def train(step):
    return {
        "kind": "train",
        "step": step,
        "loss": 4 - step / 8,
        "grad_norm": 1.0,
        "lr": 0.5,
        "consumed_samples": 16 * step,
        "tokens_per_second": 1234.0,
        "mfu": None,
    }


def validation(step):
    return [
        {
            "kind": "validation",
            "step": step,
            "set": name,
            "loss": index + 1 + step / 16,
            "stderr": None,
            "consumed_train_samples": 16 * step,
            "fingerprint": "abc",
        }
        for index, name in enumerate(KEYS)
    ]


def steps(first, last):
    """Training, with a round at every even step."""
    return [
        record
        for step in range(first, last + 1)
        for record in ([train(step)] if step else []) + (validation(step) if step % 2 == 0 else [])
    ]


def expected(last):
    trained, scored = range(1, last + 1), range(0, last + 1, 2)
    points = {
        "train/loss": [(step, 4 - step / 8) for step in trained],
        "train/grad_norm": [(step, 1) for step in trained],
        "train/lr": [(step, 0.5) for step in trained],
        "train/consumed_samples": [(step, 16 * step) for step in trained],
        "train/tokens_per_second": [(step, 1234) for step in trained],
        "by_samples/train/loss": [(16 * step, 4 - step / 8) for step in trained],
    }
    for index, key in enumerate(KEYS.values()):
        losses = [(step, index + 1 + step / 16) for step in scored]
        points[f"validation/{key}/loss"] = losses
        points[f"by_samples/validation/{key}/loss"] = [(16 * step, loss) for step, loss in losses]
        points[f"validation/{key}/consumed_train_samples"] = [(step, 16 * step) for step in scored]
    return points


def resume(run_dir, config, checkpoint=-1, lr=0.5, **options):
    params = {"optimizer": {"lr": lr}, "logging": config.model_dump(mode="json")}
    return RunLog(run_dir, config, params=params, keep=lambda r: r["step"] <= checkpoint, **options)


def run_with_two_resumes(run_dir, config):
    """Saved at 2 and lost at 4, then stopped at 6, then finished at 8 with an edited recipe."""
    for checkpoint, last, lr in [(-1, 4, 0.5), (2, 6, 0.5), (6, 8, 0.25)]:
        log = resume(run_dir, config, checkpoint, lr)
        log.write(steps(checkpoint + 1, last))
        log.close()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result
