"""How much private memory a rank needs to load a transformers model, dense or with experts.

Writes a random model of about 1 GB, and has four CPU ranks start up as `heldout eval` does, until
the weights are in place. Each rank's anonymous resident memory (Linux's RssAnon) is sampled every
millisecond. That leaves out the mapped files, which all ranks share. An idle rank is one that has
done the same with a tiny model, so that its libraries are loaded. A rank's own shards alone are a
quarter of the model.
"""

import argparse
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn
from transformers import AutoConfig, AutoModelForCausalLM

from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer import Recipe
from heldout.trainer.setup.job import StartingPoint, UserParts
from heldout.trainer.setup.parts import build_parts
from heldout.trainer.setup.session import connect
from heldout.trainer.state import TrainState

FAMILIES: dict[str, dict[str, Any]] = {
    "gemma3_text": {"intermediate_size": 4096},
    "qwen3_moe": {"moe_intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 2},
}


def write_model(family: str, folder: Path, hidden: int, layers: int) -> int:
    """Returns the size of its weights in bytes."""
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": 16 * hidden}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": hidden // 8}
    ids = {"bos_token_id": 256, "eos_token_id": 257}
    config = AutoConfig.for_model(family, **sizes, **heads, **ids, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return sum(parameter.nbytes for parameter in model.parameters())


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_during(work: Callable[[], object]) -> int:
    samples, done = [private_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(private_bytes())

    threading.Thread(target=sample, daemon=True).start()
    work()
    done.set()
    return max(samples)


def load(model: Path, search: bool) -> None:
    size = "auto" if search else 1
    values = {
        "model": {"from_pretrained": str(model)},
        "data": {"seq_len": 16},
        "validation": {
            "sets": {"a": str(model.with_name("a.jsonl"))},
            "eval_micro_batch_size": size,
        },
    }
    recipe, start = (
        Recipe.model_validate(values),
        StartingPoint(TrainState(), None, is_new_run=True),
    )
    with ExitStack() as stack:
        session = connect(recipe, stack)
        build_parts(recipe, UserParts(), session, start, training=False, run_dir=None)


def run_rank(rank: int, ranks: int, folder: Path, search: bool) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    load(folder / "tiny", search)
    idle = private_bytes()
    above_idle = peak_during(lambda: load(folder / "large", search)) - idle
    (folder / f"{rank}.json").write_text(json.dumps(above_idle))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--family", choices=FAMILIES, action="append")
    parser.add_argument("--search", action="store_true", help="also rehearse a micro-batch")
    args = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    for family in args.family or FAMILIES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            os.environ["HELDOUT_CACHE"] = str(folder / "cache")
            (folder / "a.jsonl").write_text('{"text": "one document"}\n')
            write_model(family, folder / "tiny", 32, 2)
            size = write_model(family, folder / "large", 1024, args.layers)
            spawn(run_rank, (args.ranks, folder, args.search), args.ranks)
            most = max(json.loads((folder / f"{r}.json").read_text()) for r in range(args.ranks))
        print(
            f"{family}: {size / 1e6:,.0f} MB on {args.ranks} ranks; a rank's peak was "
            f"{most / 1e6:,.0f} MB above idle, {most / size:.0%} of the model"
        )


if __name__ == "__main__":
    main()
