"""Telling the user that a model has dropout, the one exception to "the same on any layout"."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..parallel.world import World

log = logging.getLogger(__name__)


def warn_of_dropout() -> None:
    log.warning(
        "the model draws random numbers in training, as dropout does. They follow how a batch is "
        "split, so results will depend on the layout and the micro-batch, and change if it backs "
        "off. Set the model's dropout rates to 0, or keep one layout and a fixed "
        "training.micro_batch_size"
    )


def declares_dropout(model: nn.Module) -> bool:
    """What can be told without running it: from its layers, and rates that they keep by name."""
    return any(
        "dropout" in f"{type(module).__name__}.{name}".lower()
        for module in model.modules()
        for name, rate in vars(module).items()
        if isinstance(rate, float) and rate > 0
    )


@contextmanager
def watching_for_dropout(world: World) -> Iterator[None]:
    """Warns if the block draws from torch's generators on any rank, in whatever way. Collective."""
    before = world.device.rng_state()
    yield
    drew = not all(map(Tensor.equal, before, world.device.rng_state()))

    def warn(anywhere: Tensor) -> None:
        if anywhere:
            warn_of_dropout()

    world.exchange.post(torch.tensor([int(drew)]), then=warn)
