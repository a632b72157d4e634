"""Combines the few integers that ranks exchange at every step into one all-reduce on the CPU.

A small message among N ranks takes about 2N hops, whatever it holds. So the stop flag, the
failed-save flag and each loader's row counts are queued ("posted") as they arise, and all are sent
together when the first result is needed.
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
        """Queues `values`, and returns a function that gives their elementwise maximum over ranks.

        Calling that function sends the whole queue, unless `values` has already been sent. `then`
        is called with the maximum when it is sent. All ranks must post int64 vectors of the same
        sizes, and ask for the results, in the same order.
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
