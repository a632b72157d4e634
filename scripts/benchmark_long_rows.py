"""How a run's peak memory grows with `seq_len`, for tiny models of several families on a CPU.

Each run is `heldout train` in a process of its own. It takes two steps of one row, and scores a
set, on documents that each fill a row. The figure is its peak resident memory.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmark import write_texts
from timing import run
from tiny_models import write_tiny_model

LENGTHS = 1024, 10_240


def peak_mb(model, implementation, seq_len):
    folder = model.with_name(f"{model.name}-{implementation}-{seq_len}")
    folder.mkdir()
    text = write_texts(folder / "text.jsonl", ["abcdefg"[n % 7] * (seq_len - 1) for n in range(2)])
    context = {"max_position_embeddings": max(LENGTHS)}
    recipe = {
        "run_dir": str(folder / "run"),
        "model": {"from_pretrained": str(model), "implementation": implementation, **context},
        "data": {"seq_len": seq_len, "train": text, "cache_dir": str(folder / "cache")},
        "training": {"train_iters": 2, "global_batch_size": 1},
        "validation": {"sets": {"text": text}, "eval_global_batch_size": 1},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return 1000 * run("-m", "heldout.trainer", "train", folder / "recipe.yaml").peak_gb


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["llama", "gemma2", "gpt_oss", "qwen3_5_text"]
    parser.add_argument("families", nargs="*", default=default)
    with tempfile.TemporaryDirectory() as folder:
        for family in parser.parse_args().families:
            write_tiny_model(family, model := Path(folder, family))
            for implementation in ("auto", "transformers")[family != "llama" :]:
                short, long = (peak_mb(model, implementation, length) for length in LENGTHS)
                print(f"{family}, {implementation}: {short:,.0f} MB, then {long - short:+,.0f} MB")


if __name__ == "__main__":
    main()
