"""Trains your own module on your own loaders, and watches two held-out sets.

python examples/own_model.py runs/own
torchrun --nproc-per-node 2 examples/own_model.py runs/own-tp parallelism.tp=2
torchrun --nproc-per-node 2 examples/own_model.py runs/own-pp parallelism.pp=2
"""

import sys
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from torch.utils.data import DataLoader

from heldout.trainer import LoaderContext, ParallelPlan, Recipe, Trainer

VOCABULARY, WIDTH, SEQ_LEN = 32, 32, 16


class Block(nn.Module):
    """Mixes each token with the one before it."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(2 * WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        previous = F.pad(x, (0, 0, 1, -1))
        return x + self.down(F.gelu(self.up(torch.cat([x, previous], -1))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding: nn.Module | None = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(index): Block() for index in range(2)})
        self.head: nn.Module | None = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        if self.embedding is not None:
            x = self.embedding(x)
        for block in self.blocks.values():
            x = block(x)
        if self.head is None:
            return x
        logits = self.head(x)
        return logits, {"z_loss": 1e-4 * logits.logsumexp(-1).square()}


def tensor_styles(model: nn.Module) -> dict[str, ParallelStyle]:
    return {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}


def keep_stage(model: nn.Module, stage: int, stages: int) -> None:
    assert isinstance(model, Model)
    count = len(model.blocks)
    for index in range(count):
        if index * stages // count != stage:
            del model.blocks[str(index)]
    if stage > 0:
        model.embedding = None
    if stage < stages - 1:
        model.head = None


def counting(stride: int, rows: int, context: LoaderContext) -> Iterable[Tensor]:
    """This replica's part of some rows that count upwards by `stride`."""
    tokens = (torch.arange(rows)[:, None] + stride * torch.arange(SEQ_LEN + 1)) % VOCABULARY
    return DataLoader(tokens[context.replica :: context.replicas], batch_size=4, shuffle=True)


def main(run_dir: str, *overrides: str) -> None:
    settings = [
        f"run_dir={run_dir}",
        f"data.seq_len={SEQ_LEN}",
        "training={train_iters: 20, global_batch_size: 8, log_interval: 10}",
        "optimizer.lr=0.01",
        "validation={eval_interval: 10, eval_at_step_zero: true}",
    ]
    torch.manual_seed(0)
    trainer = Trainer(
        Recipe.load(None, [*settings, *overrides]),
        model=Model(),
        plan=ParallelPlan(tensor=tensor_styles, keep_stage=keep_stage, hidden_size=WIDTH),
        train_loader=lambda context: counting(1, 64, context),
        validation_loaders=lambda context: {
            "ones": counting(1, 9, context),
            "threes": counting(3, 9, context),
        },
    )
    trainer.train()
    for name, record in trainer.evaluate().items():
        print(f"{name}: loss {record['loss']:.3f}, {record['delta']:+.3f} since step 0")


if __name__ == "__main__":
    main(*sys.argv[1:])
