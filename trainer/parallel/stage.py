"""A stage: the piece of a model that one rank runs, and the root module that FSDP wraps.

Without pipeline parallelism, the whole model is one stage.
"""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...data.rows.batch import Batch


class HasBatch(Protocol):
    """All that this folder needs to know of a micro-batch."""

    batch: Batch


class Stage(nn.Module, ABC):
    """One piece of the model. The engine supplies `forward`, so this folder never sees the loss.

    torch's pipeline schedules call a stage with activations alone. So the micro-batch that they
    belong to, with its positions and targets, waits for that call in `queue`.
    """

    def __init__(self, model: nn.Module, last: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.last, self.dtype = model, last, dtype
        self.queue: deque[Any] = deque()

    def run(self, micro_batch: HasBatch, activations: Tensor | None = None) -> Tensor:
        """Runs one forward pass outside a schedule. The first stage takes no `activations`."""
        self.queue.append(micro_batch)
        output: Tensor = self(micro_batch.batch.inputs if activations is None else activations)
        return output

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Takes the next micro-batch from `queue`.

        Returns the activations for the next stage or, on the last stage, the summed loss.
        """
