"""Detects dropout in a model and warns about it.

Training otherwise gives the same results on any layout and at any micro-batch size. Dropout is the
one exception, because the random numbers that a row gets depend on how the batch is split.
"""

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
        "off. Set the dropout rates to 0, as model.config can, or keep one layout and a fixed "
        "training.micro_batch_size"
    )


def declares_dropout(model: nn.Module) -> bool:
    """Guesses whether the model has dropout, without running it.

    It looks for a positive float attribute with "dropout" in its name or its module's class name.
    """
    return any(
        "dropout" in f"{type(module).__name__}.{name}".lower()
        for module in model.modules()
        for name, rate in vars(module).items()
        if isinstance(rate, float) and rate > 0
    )


@contextmanager
def watching_for_dropout(world: World) -> Iterator[None]:
    """Warns if the `with` block draws from torch's random generators on any rank.

    Comparing the generators' states catches any draw, not only dropout. Every rank must call this.
    """
    before = world.device.rng_state()
    yield
    drew = not all(map(Tensor.equal, before, world.device.rng_state()))

    def warn(anywhere: Tensor) -> None:
        if anywhere:
            warn_of_dropout()

    world.exchange.post(torch.tensor([int(drew)]), then=warn)
