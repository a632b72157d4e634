"""A small run's records, and the points that every dashboard must show for them."""

import time

from heldout.trainer.tracking.lineage import Branch, Lineage
from heldout.trainer.tracking.log import RunLog, sync
from heldout.trainer.tracking.set_aside import SetAside
from heldout.trainer.tracking.tail import LogTrim
from heldout.trainer.validation.score_folder import ScoreFolder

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


def blend(step, **weights):
    return {"kind": "blend", "step": step, "weights": weights}


def steering(step, previous_weight, weight, **fields):
    action = (
        "raise" if weight > previous_weight else "lower" if weight < previous_weight else "hold"
    )
    return {
        "kind": "steering",
        "step": step,
        "set": "code",
        "source": "replay",
        "previous_weight": previous_weight,
        "weight": weight,
        "action": action,
        "reason": "It is near its budget.",
        "out_of_reach": False,
    } | fields


def run_steered_branch(run_dir, config):
    """Branched at 1, steered at 1 and 2, lost at 3, and resumed at 2 without the source `web`."""

    def update(step, **shares):
        sources = {name: {"weight": share} for name, share in shares.items()}
        return {"kind": "train", "step": step, "sources": sources}

    code = {"kind": "validation", "set": "code"}
    records = [
        update(1, web=0.75, replay=0.25),
        code | {"step": 1, "delta": 0.5, "max_regression": 0.25},
        steering(1, 0.25, 0.5, out_of_reach=True),
        update(2, web=0.5, replay=0.5),
        code | {"step": 2, "delta": 0.0625, "max_regression": 0.125},
        steering(2, 0.5, 0.375),
    ]
    Lineage(branches=[Branch(step=1, parent=run_dir / "parent")]).write(run_dir)
    later = [blend(2, replay=0.375, books=0.625), update(3, replay=0.375, books=0.625)]
    for checkpoint, written in [(-1, records + later), (2, [later[1]])]:
        log = resume(run_dir, config, checkpoint)
        log.write(written)
        log.close()


STEERED_BRANCH = {
    "train/sources/web/weight": [(1, 0.75), (2, 0.5), (3, 0)],
    "train/sources/replay/weight": [(1, 0.25), (2, 0.5), (3, 0.375)],
    "train/sources/books/weight": [(3, 0.625)],
    "validation/code/delta": [(1, 0.5), (2, 0.0625)],
    "validation/code/max_regression": [(1, 0.25), (2, 0.125)],
    "steering/code/previous_weight": [(1, 0.25), (2, 0.5)],
    "steering/code/weight": [(1, 0.5), (2, 0.375)],
    "steering/code/action": [(1, 1), (2, -1)],
    "steering/code/out_of_reach": [(1, 1), (2, 0)],
    "blend/weights/web": [(2, 0)],
    "blend/weights/replay": [(2, 0.375)],
    "blend/weights/books": [(2, 0.625)],
    "marks/stage": [(2, 1)],
    "marks/branch": [(1, 1)],
}


def resume(run_dir, config, checkpoint=-1, lr=0.5, **options):
    params = {"optimizer": {"lr": lr}, "logging": config.model_dump(mode="json")}
    run_dir.mkdir(parents=True, exist_ok=True)
    after_a_crash = SetAside(run_dir, "The later records are", interrupted=True)
    LogTrim(run_dir, checkpoint, lambda r: r["step"] <= checkpoint).apply(after_a_crash)
    return RunLog(run_dir, config, params=params, **options)


def run_with_two_resumes(run_dir, config):
    """Saved at 2 and lost at 4, then stopped at 6, then finished at 8 with an edited recipe."""
    for checkpoint, last, lr in [(-1, 4, 0.5), (2, 6, 0.5), (6, 8, 0.25)]:
        log = resume(run_dir, config, checkpoint, lr)
        log.write(steps(checkpoint + 1, last))
        log.close()


def run_with_a_scorer(run_dir, config, has_arrived=lambda: True):
    """The points of `expected(8)`, some from a scorer: during the run, out of order, and after."""

    def is_late(record):
        return record.get("set") == "c#" or (record.get("set"), record["step"]) == ("wiki", 2)

    def score(*at):
        folder.append([r for step in at for r in validation(step) if is_late(r)])

    folder = ScoreFolder(run_dir)
    folder.path.mkdir(parents=True)
    log = resume(run_dir, config)
    log.write([record for record in steps(0, 8) if not is_late(record)])
    score(4)
    eventually(has_arrived)
    score(0)
    folder.append([validation(4)[0] | {"loss": 99.0}])  # the trainer has this one too
    log.close()
    score(8, 2, 6)
    params = {"optimizer": {"lr": 0.5}, "logging": config.model_dump(mode="json")}
    for _ in range(2):
        sync(run_dir, config, params)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result
