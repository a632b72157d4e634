"""Gives a model the further tensors of its batches, such as images, that it takes by name."""

import logging

from torch import Tensor, nn

from ...data.rows.batch import Batch
from ..errors import LoneRankError
from ..model.interface import batch_arguments, extra_arguments
from ..parallel.mesh import Mesh

log = logging.getLogger(__name__)


class ExtraInputs:
    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._mesh, self._taken = mesh, extra_arguments(model)
        self._agrees = bool(self._taken) and "step_has_extras" in batch_arguments(model)
        self._ignored: set[str] = set()

    def of(self, batch: Batch) -> dict[str, Tensor]:
        """Returns them on the device, and warns once of each that the model does not take."""
        if ignored := batch.extra_names() - self._taken - self._ignored:
            self._ignored |= ignored
            log.warning(
                "The model takes no %s, so that part of the batches is ignored",
                " or ".join(sorted(ignored)),
            )
        tensors = batch.further(self._taken)
        if tensors and self._mesh.layout.cp > 1:
            raise LoneRankError(f"parallelism.cp cannot split a batch's {min(tensors)}")
        return {name: self._mesh.device.upload(tensor) for name, tensor in tensors.items()}

    def on_any_rank(self, batch: Batch) -> bool:
        """Whether any rank's batch has one that the model takes. Every rank must call this."""
        here = self._agrees and bool(batch.extra_names() & self._taken)
        if not self._agrees or self._mesh.rehearsal:
            return here
        return bool(self._mesh.world.highest(int(here)))
