"""The learning rate as a function of the step, so that a resume has nothing to restore."""

import math

from ..engine.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, train_iters: int | None) -> float:
    """Returns the learning rate of update `step`, counted from 1. No update has a rate of zero."""
    if step <= config.warmup_iters:
        return config.lr * step / config.warmup_iters
    if config.schedule == "constant" or train_iters is None:
        return config.lr
    start = config.warmup_iters
    if config.schedule == "wsd":
        start = max(start, train_iters - (config.decay_iters or math.ceil(train_iters / 5)))
    progress = max(0, step - 1 - start) / (train_iters - start)
    left = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return config.min_lr + (config.lr - config.min_lr) * left
