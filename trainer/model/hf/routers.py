"""The routers' balancing loss, and each layer's load."""

from typing import Any

from torch import Tensor, nn

from ..interface import Counts


class Balancing:
    problem: str | None = None

    @classmethod
    def attach(cls, lm: Any, layers: nn.ModuleList) -> "Balancing | None":
        return None

    def start(self) -> None:
        raise NotImplementedError

    def finish(self, real: Tensor, row_split: Any) -> dict[str, Tensor | Counts]:
        raise NotImplementedError
