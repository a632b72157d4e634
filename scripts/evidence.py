"""Scores one model and the same sets with heldout, Hugging Face Trainer and lm-evaluation-harness.

Prints a Markdown table. The harness's row needs `pip install lm-eval`.
"""

import argparse
import json
import math
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

SETTINGS = [(1, 1), (8, 1), (4, 2)]  # rows in each rank's batch, ranks


def launch(ranks, *command):
    torchrun = []
    if ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        torchrun = ["-m", "torch.distributed.run", *address, f"--nproc-per-node={ranks}"]
    command = [sys.executable, *torchrun, *map(str, command)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def heldout(model, sets, seq_len, batch, ranks):
    keys = {
        "model.from_pretrained": model,
        "data.seq_len": seq_len,
        "training.precision": "fp32",
        "validation.eval_micro_batch_size": batch,
        "validation.sets": sets,
    }
    overrides = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    lines = launch(ranks, "-m", "heldout.trainer", "eval", *overrides, "--json").splitlines()
    return [f"{r['loss']:.6f} | {r['bits_per_byte']:.6f}" for r in map(json.loads, lines)]


def trainer(model, sets, seq_len, batch, ranks):
    cells = []
    with tempfile.TemporaryDirectory() as scratch:
        flags = "--scratch", scratch, "--batch", batch, "--seq-len", seq_len
        for path in sets:
            output = launch(
                ranks, Path(__file__).with_name("peer.py"), "score", model, path, *flags
            )
            loss = float(re.search(r"^scored (\S+)", output, re.MULTILINE)[1])
            cells.append(f"{loss:.6f} | ")
    return cells


def harness(model, sets, seq_len):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from transformers import AutoConfig, PreTrainedTokenizerFast

    # From the file, as heldout does: AutoTokenizer may split text differently.
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(Path(model, "tokenizer.json")))
    config = AutoConfig.from_pretrained(model)
    tokenizer.bos_token_id, tokenizer.eos_token_id = config.bos_token_id, config.eos_token_id
    scorer = HFLM(model, tokenizer=tokenizer, max_length=seq_len, dtype="float32", device="cpu")
    cells = []
    for path in sets:
        lines = Path(path).read_text(encoding="utf-8").splitlines()
        texts = [json.loads(line)["text"] for line in lines]
        requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts]
        bits = -math.fsum(scorer.loglikelihood_rolling(requests, disable_tqdm=True)) / math.log(2)
        cells.append(f" | {bits / sum(len(text.encode()) for text in texts):.6f}")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", help="JSONL files with a `text` field")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--seq-len", type=int, default=512)
    options = parser.parse_args()
    model = options.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    shared = model, options.sets, options.seq_len

    def row(*cells):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    row("", "batch", "ranks", *(f"{Path(p).stem}: loss | bits per byte" for p in options.sets))
    row(*["---"] * (3 + 2 * len(options.sets)))
    for name, score in (("heldout", heldout), ("Hugging Face Trainer", trainer)):
        for batch, ranks in SETTINGS:
            row(name, batch, ranks, *score(*shared, batch, ranks))
    row("lm-evaluation-harness", 1, 1, *harness(*shared))


if __name__ == "__main__":
    main()
