"""Compares steered replay with the best fixed share that hindsight can find.

A small model learns one domain, and is then trained on another with the first replayed. PROSE is a
JSON Lines file of about a megabyte of English. The Python and C++ are already on this machine.
"""

import argparse
import json
import os
import random
import sysconfig
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

BUDGETS = {("python", "prose"): 0.25, ("prose", "c++"): 0.22}  # by (old domain, new domain)
LOW, HIGH = 0.02, 0.6
STEPS, EVAL_INTERVAL, HELD_OUT = 240, 12, 60
MODEL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def write_domains(prose: Path, folder: Path) -> None:
    torch = find_spec("torch")
    assert torch and torch.origin

    def paragraphs(paths: Iterable[Path]) -> list[str]:
        return [p for path in paths for p in path.read_text(errors="replace").split("\n\n")]

    articles = [json.loads(line)["text"] for line in prose.read_text().splitlines()]
    domains = {
        "prose": [line for article in articles for line in article.splitlines()],
        "python": paragraphs(Path(sysconfig.get_path("stdlib")).glob("*.py")),
        "c++": paragraphs((Path(torch.origin).parent / "include/c10").rglob("*.h")),
    }
    for name, texts in domains.items():
        passages = sorted({text for text in texts if 200 <= len(text) < 1200})
        random.Random(0).shuffle(passages)
        lines = [json.dumps({"text": text}) + "\n" for text in passages]
        (folder / f"{name}.jsonl").write_text("".join(lines[:HELD_OUT]))
        (folder / f"{name}-train.jsonl").write_text("".join(lines[HELD_OUT:]))


@dataclass(frozen=True)
class Outcome:
    change: float  # of the old domain's loss, at the end
    worst: float  # and at its highest
    gain: float  # how far the new domain's loss fell
    replay: float  # the share of all samples


@dataclass(frozen=True)
class Trial:
    folder: Path
    old: str
    new: str
    budget: float
    seed: int
    overrides: tuple[str, ...]

    def train(self, name: str, overrides: Iterable[str] = (), **sections: Any) -> Path:
        from heldout.trainer import Recipe, Trainer

        run_dir = self.folder / f"{self.old}-{self.seed}-{name}"
        values = {
            "run_dir": str(run_dir),
            "seed": self.seed,
            "model": MODEL,
            "data": {"tokenizer": "bytes", "seq_len": 64, "train": sections.pop("train")},
            "training": {"train_iters": STEPS, "global_batch_size": 32, "micro_batch_size": 32},
            "optimizer": {"lr": 3e-3, "warmup_iters": 12},
            "logging": {"tensorboard": False},
        }
        for section, changes in sections.items():
            values[section] = {**values.get(section, {}), **changes}  # type: ignore[dict-item]
        (recipe := run_dir.with_name(f"{run_dir.name}.yaml")).write_text(json.dumps(values))
        with redirect_stdout(StringIO()):
            Trainer(Recipe.load(recipe, overrides)).train()
        return run_dir

    @cache  # noqa: B019
    def first_stage(self) -> Path:
        return self.train(
            "first",
            train=f"{self.folder}/{self.old}-train.jsonl",
            training={"train_iters": 3 * STEPS, "log_interval": STEPS},
            optimizer={"lr": 1e-2},
        )

    def second_stage(self, share: float, steered: bool = False, watch: bool = True) -> Outcome:
        """Without `watch`, only the ends of the run are scored."""
        old = {"path": f"{self.folder}/{self.old}.jsonl", "max_regression": self.budget}
        old |= {"protected_by": "old"} if steered else {}
        old |= {"eval_interval": EVAL_INTERVAL} if watch else {}
        run_dir = self.train(
            f"{self.new}-{share}-{'steered' if steered else 'fixed'}{'' if watch else '-ends'}",
            self.overrides,
            train={
                "old": {"path": f"{self.folder}/{self.old}-train.jsonl", "weight": share},
                "new": {"path": f"{self.folder}/{self.new}-train.jsonl", "weight": 1 - share},
            },
            validation={
                "eval_at_step_zero": True,
                "eval_micro_batch_size": 32,
                "sets": {"old": old, "new": f"{self.folder}/{self.new}.jsonl"},
            },
            checkpoint={"finetune_from": str(self.first_stage())},
        )
        records = list(map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines()))
        changes = {
            name: [r["delta"] for r in records if r["kind"] == "validation" and r["set"] == name]
            for name in ("old", "new")
        }
        last = next(record for record in reversed(records) if record["kind"] == "train")
        replay = last["sources"]["old"]["samples"] / last["consumed_samples"]
        return Outcome(changes["old"][-1], max(changes["old"]), -changes["new"][-1], replay)

    def best_fixed(self) -> Outcome:
        """Bisects to 0.01, and returns the run with the most gain among those within the budget."""
        low, high, gains = round(100 * LOW), round(100 * HIGH), {}
        while high - low > 1:
            middle = (low + high) // 2
            outcome = self.second_stage(middle / 100, watch=False)
            if outcome.change <= self.budget:
                high, gains[middle / 100] = middle, outcome.gain
            else:
                low = middle
        return self.second_stage(max(gains, key=gains.__getitem__, default=HIGH))


def compare(trial: Trial) -> tuple[str, bool]:
    """Returns the trial's rows of the table, and whether it met every target."""
    best, unsteered = trial.best_fixed(), trial.second_stage(LOW, watch=False)
    low, high = (trial.second_stage(start, steered=True) for start in (LOW, HIGH))
    rows = [
        f"| {trial.old} → {trial.new} | {trial.seed} | {name} | {run.change:+.3f} "
        f"| {run.gain / best.gain:.1%} | {run.replay:.3f} | {run.worst:+.3f} |"
        for name, run in (("best fixed", best), (f"from {LOW}", low), (f"from {HIGH}", high))
    ]
    rows[0] += f" a fixed {LOW} ends at {unsteered.change / trial.budget:.1f}× the budget"
    met = all(r.change <= trial.budget and r.gain >= 0.95 * best.gain for r in (low, high))
    return "\n".join(rows), met and low.replay <= 2 * best.replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path)
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE, for the second stage")
    parser.add_argument("--seeds", type=int, nargs="+", default=[6, 7, 8])
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor(args.processes) as pool:
        folder = Path(temporary)
        os.environ["HELDOUT_CACHE"] = str(folder / "cache")
        write_domains(args.prose, folder)
        trials = [
            Trial(folder, *pair, budget, seed, tuple(args.overrides))
            for pair, budget in BUDGETS.items()
            for seed in args.seeds
        ]
        print("| Domains | Seed | Replay | Change at the end | Gain | Replay used | Worst change |")
        met = 0
        for rows, passed in pool.map(compare, trials):
            print(rows, flush=True)
            met += passed
    print(f"{met} of {len(trials)} trials met every target")


if __name__ == "__main__":
    main()
