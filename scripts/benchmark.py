"""Times heldout against Hugging Face Trainer: same weights, rows, precision and threads.

Each trainer is a process of its own, timed from here by when its lines of output arrive.
With a GPU the workload is a Llama 3.2 1B shape, which needs no download.
"""

import argparse
import json
import statistics
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from timing import HERE, WARM_UP_STEPS, ratios, run, spread
from transformers import LlamaConfig, LlamaForCausalLM

from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer import Recipe, devices
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job

LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}
# The command without its last checkpoint, which is 15 GB for the GPU's model and is not timed.
UNSAVED = (
    "from heldout.trainer import cli; from heldout.trainer.saving.saver import Saver; "
    "Saver.save = lambda *_: None; cli.main()"
)


@dataclass(frozen=True)
class Workload:
    sizes: tuple  # hidden, layers, heads, KV heads, MLP, vocabulary
    tokenizer: str
    seq_len: int
    rows: int  # in a step
    micro: int  # heldout's rows in a pass
    peer_micro: int  # transformers holds all of a pass's logits


CPU = Workload((384, 6, 6, 2, 1024, 49_152), "HuggingFaceTB/SmolLM2-135M", 512, 4, 4, 4)
GPU = Workload((2048, 16, 32, 8, 8192, 128_256), "bytes", 4096, 16, 4, 2)


def write_texts(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


class Bench:
    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.device = devices.of_this_rank()
        self.work = work = GPU if self.device.location.type == "cuda" else CPU
        self.model = folder / "model"
        tokenizer = load_tokenizer(work.tokenizer)
        names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        config = LlamaConfig(
            **dict(zip((*names, "intermediate_size", "vocab_size"), work.sizes, strict=True)),
            tie_word_embeddings=True,
            max_position_embeddings=work.seq_len,
            bos_token_id=tokenizer.bos_id,
            eos_token_id=tokenizer.eos_id,
        )
        torch.manual_seed(0)
        with self.device.location:
            LlamaForCausalLM(config).save_pretrained(self.model)
        torch.cuda.empty_cache()
        tokenizer.save(self.model)
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        sources = [path.read_text("utf-8", errors="replace") for path in files]
        self.text = write_texts(folder / "train.jsonl", sources)
        self.short = [p for text in sources for p in text.split("\n\n") if 20 < len(p) < 1500]
        self.recipe = {
            "model": {"from_pretrained": str(self.model)},
            "data": {
                "seq_len": work.seq_len,
                "train": self.text,
                "cache_dir": str(folder / "cache"),
            },
            "training": {
                "train_iters": WARM_UP_STEPS + options.steps,
                "global_batch_size": work.rows,
                "micro_batch_size": work.micro,
                "compile": True,
            },
            "optimizer": {"schedule": "constant"},
        }
        self.environment = {}  # of heldout's processes
        self.speeds = {}  # heldout's in training, by precision
        self.job = plan_job(Recipe.model_validate(self.recipe), 1, UserParts(), training=True)

    def heldout(self, *overrides, launcher=None, **sections):
        """The run's output and its records."""
        launcher = launcher or (("-c", UNSAVED) if self.work is GPU else ("-m", "heldout.trainer"))
        with tempfile.TemporaryDirectory(dir=self.folder) as run_dir:
            recipe = Path(run_dir, "benchmark.yaml")
            recipe.write_text(json.dumps({**self.recipe, **sections, "run_dir": run_dir}))
            output = run(*launcher, "train", recipe, *overrides, **self.environment)
            lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
        return output, list(map(json.loads, lines))

    def speed(self, output):
        return self.work.rows * self.work.seq_len / statistics.median(output.step_seconds())

    def peer(self, task, data, *flags):
        return run(HERE / "peer.py", task, self.model, data, "--scratch", self.folder, *flags)

    def training(self, precision):
        work, dtype = self.work, {"bf16": torch.bfloat16, "fp32": torch.float32}[precision]
        rows = [
            self.job.train_rows[i] for i in range(work.rows * (WARM_UP_STEPS + self.options.steps))
        ]
        columns = {
            key: [getattr(row, key) for row in rows] for key in ("inputs", "targets", "positions")
        }
        np.savez(self.folder / "rows.npz", **columns)
        flags = ["--precision", precision, "--batch", work.peer_micro]
        flags += ["--accumulate", work.rows // work.peer_micro]

        def ours():
            output, records = self.heldout(f"training.precision={precision}")
            output.peak_gb = records[-1]["peak_memory_gb"] if work is GPU else output.peak_gb
            return output

        trainers = {
            "heldout": ours,
            "Trainer": lambda: self.peer("train", self.folder / "rows.npz", *flags),
            "Trainer, compiled": lambda: self.peer(
                "train", self.folder / "rows.npz", *flags, "--compile"
            ),
        }
        if self.options.goals_only:
            del trainers["Trainer"]
        speeds, memory, losses, peaks = {name: [] for name in trainers}, {}, {}, []
        for _ in range(self.options.repeats):
            gpu = work is GPU
            peaks.append(
                self.device.peak_flops(dtype) if gpu else self.device.matmul_rate(dtype, 4096, 3)
            )
            for name, trainer in trainers.items():
                output = trainer()
                steps = output.matches(r"step \d\S*\s+loss (\S+)")
                speeds[name].append(self.speed(output))
                on_device = [float(m[1]) for _, m in output.matches(r"device memory (\S+)")]
                memory[name], losses[name] = (
                    max(on_device or [output.peak_gb]),
                    float(steps[-1][1][1]),
                )

        self.speeds[precision] = statistics.median(speeds["heldout"])
        peak, flops = max(peaks), self.job.model_spec.arch.flops_per_token(work.seq_len)
        print(f"\nTraining in {precision}; the peak is {peak / 1e9:,.0f} GFLOP/s")
        print("| | tokens/s | heldout's speed-up | share of the peak | peak GB | last loss |")
        for name, speed in speeds.items():
            share = statistics.median(speed) * flops / peak
            cells = name, spread(speed), ratios(speeds["heldout"], speed), f"{share:.0%}"
            print(f"| {' | '.join(cells)} | {memory[name]:.2f} | {losses[name]:.4f} |", flush=True)
        if max(losses.values()) - min(losses.values()) > LOSS_TOLERANCE[precision]:
            sys.exit("The losses differ, so these are not the same work.")

    def through_transformers(self):
        """The same Llama and rows, on the native decoder and as a transformers model."""
        speeds, losses = {}, []
        for _ in range(self.options.repeats):
            for implementation in ("auto", "transformers"):
                output, records = self.heldout(f"model.implementation={implementation}")
                speeds.setdefault(implementation, []).append(self.speed(output))
                losses.append(records[-1]["loss"])
        native, wrapped = speeds.values()
        print(f"\nThe native decoder trains at {spread(native)} tokens/s")
        print(f"Through transformers: {spread(wrapped)}, or {ratios(wrapped, native)} of that")
        if max(losses) - min(losses) > LOSS_TOLERANCE["bf16" if self.work is GPU else "fp32"]:
            sys.exit("The losses differ, so these are not the same work.")

    def default_recipe(self):
        """The first steps of a long run that sets only its length and its global batch."""
        steps = WARM_UP_STEPS + self.options.steps
        plain = {"train_iters": 1000, "exit_interval": steps, "global_batch_size": self.work.rows}
        recipes = {
            "The benchmark's recipe": {},
            "The default recipe": {"training": plain},
            "With compile: false": {"training": plain | {"compile": False}},
        }
        speeds = {name: [] for name in recipes}
        for _ in range(self.options.repeats):
            for name, sections in recipes.items():
                speeds[name].append(self.speed(self.heldout(**sections)[0]))
        print()
        for name, speed in speeds.items():
            share = ratios(speed, speeds["The benchmark's recipe"])
            print(f"{name}: {spread(speed)} tokens/s, or {share} of the first", flush=True)

    def rounds(self, sets, count):
        """The seconds of each of `count` rounds, and the last round's records."""
        validation = {"sets": sets, "eval_interval": 1, "eval_micro_batch_size": self.work.micro}
        overrides = "training.precision=bf16", f"training.train_iters={count}"
        output, records = self.heldout(*overrides, validation=validation)
        last = [r for r in records if r["kind"] == "validation" and r["step"] == count]
        return output.between(r"step \d", "Validation at"), last

    def validation(self):
        paths = self.options.sets or [write_texts(self.folder / "short.jsonl", self.short[:1500])]
        count = 1 + self.options.repeats  # the first round warms up
        print("\nValidation in bf16")
        print("| set | rows full | tokens/s | speed-up on batches of 8 | sorted | on training |")
        for path in paths:
            seconds, (record,) = self.rounds({"set": str(path)}, count)
            speed = [record["tokens"] / s for s in seconds[1:]]
            full = record["tokens"] / record["samples"] / self.work.seq_len
            cells = [Path(path).stem, f"{full:.1%}", spread(speed)]
            flags = (
                "--precision",
                "bf16",
                "--batch",
                8,
                "--rounds",
                count,
                "--seq-len",
                self.work.seq_len,
            )
            for order in ((), ("--sort",)):
                if self.options.goals_only:
                    cells.append("")
                    continue
                theirs = self.peer("score", path, *flags, *order).between("scoring", "scored")
                cells.append(ratios(theirs[1:], seconds[1:]))
            trained = self.speeds.get("bf16")
            cells.append(f"{statistics.median(speed) / trained:.2f}×" if trained else "")
            print(f"| {' | '.join(cells)} |", flush=True)

    def small_sets(self, count):
        lines = [
            line.strip() for text in self.short for line in text.splitlines() if 20 < len(line) < 60
        ]
        return {
            str(n): write_texts(self.folder / f"set-{n}.jsonl", lines[20 * n : 20 * n + 20])
            for n in range(count)
        }

    def many_sets(self):
        sets = self.small_sets(500)
        self.rounds({"warm-up": sets["0"]}, 1)  # fills the compiler's cache
        per_row = []
        for named in (sets, {"all": list(sets.values())}):
            seconds, records = self.rounds(named, self.options.repeats)
            per_row.append([s / sum(record["samples"] for record in records) for s in seconds])
        print(f"\n500 sets take {ratios(*per_row)} times the time per row of one set")

    def overhead(self):
        launcher = (HERE / "time_engine.py",)
        output, _ = self.heldout("training.precision=bf16", launcher=launcher)
        calls = [(float(m[1]), float(m[2])) for _, m in output.matches(r"engine (\S+) (\S+)")]
        outside = [
            (start - ended) / (end - ended) * 100 for (_, ended), (start, end) in pairwise(calls)
        ]
        print(f"\nOutside forward, backward and the optimizer: {spread(outside[1:], 2)}% of a step")


def main():
    parts = {
        "bf16": lambda bench: bench.training("bf16"),
        "fp32": lambda bench: bench.training("fp32"),
        "default": Bench.default_recipe,
        "transformers": Bench.through_transformers,
        "validation": Bench.validation,
        "many-sets": Bench.many_sets,
        "overhead": Bench.overhead,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--steps", type=int, default=6, help="timed steps in a training run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--sets", nargs="+", help="JSONL validation sets; by default, Python's code"
    )
    parser.add_argument(
        "--goals-only", action="store_true", help="of Trainer's runs, only compiled training"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options)
        threads = torch.get_num_threads()
        print(f"torch {torch.__version__} on {bench.device.name}, {threads} threads")
        for part in options.parts:
            parts[part](bench)


if __name__ == "__main__":
    main()
