"""How long training pauses for a background save, against a synchronous one.

Saves fp32 weights of the shapes of SmolLM2-135M with both AdamW moments, from one process.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from heldout.checkpointing.store import CheckpointStore

VOCABULARY, WIDTH, KEY_WIDTH, MLP_WIDTH, LAYERS = 49152, 576, 192, 1536, 30
KINDS = ["model", "optimizer.exp_avg", "optimizer.exp_avg_sq"]


def training_tensors(device: str) -> dict[str, torch.Tensor]:
    layer = [(WIDTH, WIDTH), (KEY_WIDTH, WIDTH), (WIDTH,), (MLP_WIDTH, WIDTH)] * 2
    shapes = [(VOCABULARY, WIDTH), (WIDTH,), *[*layer, (WIDTH, MLP_WIDTH)] * LAYERS]
    return {
        f"{kind}.{i}": torch.rand(shape, device=device)
        for kind in KINDS
        for i, shape in enumerate(shapes)
    }


def pauses(
    tensors: dict[str, torch.Tensor], folder: Path, saves: int, *, background: bool
) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory(dir=folder) as root:
        # Nothing is removed, so that deleting files does not pad the synchronous time.
        store = CheckpointStore(Path(root), None, keep_last=None, background=background)
        for step in range(saves):
            start = time.perf_counter()
            store.save(step, tensors, {"step": step})
            seconds.append(time.perf_counter() - start)
            store.wait()  # a run trains meanwhile
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--saves", type=int, default=3, help="of each kind; 1.6 GB each")
    args = parser.parse_args()
    if args.saves < 2:
        parser.error("--saves must be at least 2")

    tensors = training_tensors(args.device)
    parameters = sum(tensor.numel() for tensor in tensors.values()) / len(KINDS)
    size = sum(tensor.nbytes for tensor in tensors.values())
    print(f"{parameters / 1e6:.1f}M parameters on {args.device}, {size / 1e9:.2f} GB a checkpoint")
    synchronous = statistics.median(pauses(tensors, args.folder, args.saves, background=False))
    first, *later = pauses(tensors, args.folder, args.saves, background=True)
    for label, seconds in [
        ("synchronous (median)", synchronous),
        ("background, first", first),
        ("background, later (median)", statistics.median(later)),
    ]:
        print(f"{label:<28}{seconds:6.2f} s{seconds / synchronous:6.0%}")


if __name__ == "__main__":
    main()
