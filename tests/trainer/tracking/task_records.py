"""The records of tasks and sample prompts, and what every dashboard must show for them."""

import html
import re

from heldout.trainer.tracking.log import sync
from heldout.trainer.validation.score_folder import ScoreFolder
from tests.trainer.tracking.records import resume

NOTE = "bleu is no mean over questions, so it has no paired interval"
PROMPT = "Say <b>*hi*</b>:"
AWKWARD = "\n  ```\n# a | b\t<script>&amp;</pre>\n \n[x](y) "


def task(name, delta=0.25, margin=0.125, **fields):
    return {
        "kind": "task",
        "step": 50,
        "set": name,
        "metric": name.rpartition("/")[2],
        "higher_is_better": True,
        "value": 0.625,
        "stderr": 0.0125,
        "delta": delta,
        "delta_stderr": margin / 1.962,
        "delta_low": delta - margin,
        "delta_high": delta + margin,
        "documents": 1200,
        "paired_documents": 1200,
        "cut_documents": 0,
        "fingerprint": "abc",
    } | fields


def corpus_metric(name, delta, **fields):
    nulls = dict.fromkeys(["stderr", "delta_stderr", "delta_low", "delta_high"])
    return task(name, delta, paired_documents=0, note=NOTE, **nulls) | fields


def sample(step, text, number=1, **fields):
    return {
        "kind": "sample",
        "step": step,
        "set": f"samples/{number}",
        "prompt": PROMPT,
        "text": text,
        "baseline_text": None,
        "fingerprint": "abc",
        "consumed_train_samples": 16 * step,
    } | fields


def task_round(step):
    shared = {"step": step, "higher_is_better": True, "value": step / 8, "fingerprint": "abc"}
    filtered = "exact_match,strict-match"
    return [
        shared
        | {"kind": "task", "set": "quiz/acc", "metric": "acc", "consumed_train_samples": 16 * step}
        | {"delta": -step / 16, "max_regression": 0.25},
        shared | {"kind": "task", "set": f"gsm8k/{filtered}", "metric": filtered},
        shared | {"kind": "group", "set": "mmlu/acc", "metric": "acc"},
        sample(step, f"{AWKWARD}{step}", baseline_text="before"),
    ]


def run_with_tasks(run_dir, config):
    """Rounds at 0 and 4, the second repeated after a crash, and then a scorer's round at 2."""
    for checkpoint, written in [(-1, task_round(0) + task_round(4)), (0, task_round(4))]:
        log = resume(run_dir, config, checkpoint)
        log.write(written)
        log.close()
    folder = ScoreFolder(run_dir)
    folder.path.mkdir()
    folder.append(task_round(2))
    sync(run_dir, config, {"optimizer": {"lr": 0.5}, "logging": config.model_dump(mode="json")})


def plain_answer(step):
    return (
        f"Prompt:\n{PROMPT}\n\nAnswer at step {step}:\n{AWKWARD}{step}\n\n"
        "The baseline's answer:\nbefore"
    )


def preformatted(page):
    """The text of each <pre>, which must hold no markup."""
    return [html.unescape(text) for text in re.findall("<pre><code>([^<]*)</code></pre>", page)]


_VALUES = [(0, 0), (2, 0.25), (4, 0.5)]
TASK_POINTS = {
    "task/quiz/acc/value": _VALUES,
    "task/quiz/acc/delta": [(0, 0), (2, -0.125), (4, -0.25)],
    "task/quiz/acc/max_regression": [(0, 0.25), (2, 0.25), (4, 0.25)],
    "task/quiz/acc/delta_limit": [(0, -0.25), (2, -0.25), (4, -0.25)],
    "task/quiz/acc/consumed_train_samples": [(0, 0), (2, 32), (4, 64)],
    "by_samples/task/quiz/acc/value": [(0, 0), (32, 0.25), (64, 0.5)],
    "task/gsm8k/exact_match_strict_match-bdaa0c4a/value": _VALUES,
    "task_group/mmlu/acc/value": _VALUES,
}
