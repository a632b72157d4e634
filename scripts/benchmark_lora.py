"""Times one epoch of LoRA on a chat file, in heldout and in TRL's SFTTrainer, in turn.

Both train rank-16 adapters on every linear layer, on the replies alone. The speed is the targets of
all steps after the warm-up, over their time. TRL's best settings are found on a few conversations.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from timing import HERE, WARM_UP_STEPS, ratios, run, spread

MODEL, TOKENIZER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN, ROWS = 512, 3  # about the 8 conversations of a step in TRL

UNPADDED = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
PACKED = {"packing": True, "max_length": SEQ_LEN, "per_device_train_batch_size": ROWS}
# Every batch has one shape, or the whole model would be compiled again.
COMPILED = {"torch_compile": True, "pad_to_multiple_of": SEQ_LEN, "dataloader_drop_last": True}
CANDIDATES = {  # each is also without recomputation, and with its weights in the run's precision
    "one conversation a pass": UNPADDED,
    "sorted by length": {"train_sampling_strategy": "group_by_length"},
    "packed": PACKED,
    "packed and compiled": PACKED | COMPILED,
}


def measured(output, targets):
    return sum(targets[WARM_UP_STEPS:]) / sum(output.step_seconds()), output.peak_gb


def heldout(chats, precision, **training):
    with tempfile.TemporaryDirectory() as run_dir:
        recipe = {
            "run_dir": run_dir,
            "model": {"from_pretrained": MODEL, "lora": {"rank": 16, "alpha": 32}},
            "data": {"seq_len": SEQ_LEN, "tokenizer": TOKENIZER, "train": str(chats)},
            "training": {"epochs": 1, "global_batch_size": ROWS, "precision": precision} | training,
        }
        Path(run_dir, "lora.yaml").write_text(json.dumps(recipe))
        output = run("-m", "heldout.trainer", "train", Path(run_dir, "lora.yaml"))
        lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return measured(output, [r["tokens"] for r in map(json.loads, lines) if r["kind"] == "train"])


def trl(chats, precision, candidate=None):
    settings = {"bf16": precision == "bf16"}
    if candidate:
        dtype = {"bf16": "bfloat16", "fp32": "float32"}[precision]
        settings |= {"activation_checkpointing": False, "model_init_kwargs": {"dtype": dtype}}
        settings |= CANDIDATES[candidate]
    output = run(HERE / "peer_trl.py", MODEL, TOKENIZER, chats, json.dumps(settings))
    return measured(output, [int(m[1]) for _, m in output.matches(r"step .* targets (\d+)")])


def best_candidate(options):
    lines = options.chats.read_text(encoding="utf-8").splitlines(keepends=True)
    speeds = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "few.jsonl").write_text("".join(lines[: options.trial]), encoding="utf-8")
        for name in options.candidates:
            speeds[name], memory = trl(Path(folder, "few.jsonl"), options.precision, name)
            print(
                f"Trial of TRL, {name}: {speeds[name]:.0f} targets/s, {memory:.2f} GB", flush=True
            )
    return max(speeds, key=speeds.get)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="JSONL with `messages`, each with one reply")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--trial", type=int, default=48, help="conversations for each candidate")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    best = best_candidate(options) if options.candidates[1:] else options.candidates[0]
    work = options.chats.resolve(), options.precision
    trainers = {
        "heldout, compiled, one row a pass": partial(
            heldout, *work, compile=True, micro_batch_size=1
        ),
        "heldout as shipped": partial(heldout, *work),
        "TRL as shipped": partial(trl, *work),
        f"TRL, {best}": partial(trl, *work, best),
    }
    results = {name: [] for name in trainers}
    for _ in range(options.repeats):
        for name, trainer in trainers.items():
            results[name].append(trainer())
    print("| | targets/s | the first's speed-up | peak GB |")
    first = [speed for speed, _ in next(iter(results.values()))]
    for name, runs in results.items():
        speeds, memory = zip(*runs, strict=True)
        print(f"| {name} | {spread(speeds)} | {ratios(first, speeds)} | {max(memory):.2f} |")


if __name__ == "__main__":
    main()
