"""The small numbers that hosts swap at every step, sent as one message.

A message among N ranks takes about 2N hops, whatever its size. So the flag to stop, the flag for a
failed save and each loader's counts of rows are posted as they come, and all travel together when
the first of them is needed.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor


class Exchange:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._unsent: list[tuple[Tensor, Callable[[Tensor], None]]] = []

    def post(
        self, values: Tensor, then: Callable[[Tensor], None] = lambda _: None
    ) -> Callable[[], Tensor]:
        """Returns a function that gives the elementwise maximum of `values` over the ranks.

        `then` is also given it, when the message is sent. All ranks must post int64 vectors of the
        same sizes, and ask for them, in the same order.
        """
        message = self._unsent
        message.append((values, then))

        def result() -> Tensor:
            if message is self._unsent:
                self._send()
            return values

        return result

    def _send(self) -> None:
        message, self._unsent = self._unsent, []
        joined = torch.cat([values for values, _ in message])
        if self._group:
            dist.all_reduce(joined, dist.ReduceOp.MAX, group=self._group)
        answers = joined.split([len(values) for values, _ in message])
        for (values, then), answer in zip(message, answers, strict=True):
            then(values.copy_(answer))
