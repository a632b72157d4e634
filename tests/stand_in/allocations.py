"""The bytes of live tensors, counted as a GPU's allocator would count them."""

import weakref
from unittest.mock import patch

import torch
from torch._library.custom_ops import OPDEFS
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def run_and_watch(mode, function, args, kwargs):
    """Runs an operator for a dispatch mode, which also sees what heldout's own operators call."""
    if function.namespace != "heldout":
        return function(*args, **kwargs)
    TorchDispatchMode.__enter__(mode)
    try:
        return OPDEFS[function.name()]._init_fn(*args, **kwargs)
    finally:
        TorchDispatchMode.__exit__(mode, None, None, None)


class Allocations(TorchDispatchMode):
    """Sees what each operator returns, and so not into compiled code. Raises past `capacity`."""

    def __init__(self, capacity=float("inf"), counts=lambda tensor: type(tensor) is torch.Tensor):
        super().__init__()
        self.capacity, self.now, self.peak = capacity, 0, 0
        self._counts, self._sizes = counts, {}

    def __enter__(self):
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage, size):  # how FSDP frees and restores gathered weights
            resize(storage, size)
            if id(storage) in self._sizes:
                self._note(storage)
            return storage

        self._resizing = patch.object(torch.UntypedStorage, "resize_", counted_resize)
        self._resizing.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._resizing.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # it comes back as operators on local tensors
        result = run_and_watch(self, function, args, kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and self._counts(tensor):
                self._note(tensor.untyped_storage())
        return result

    def use_briefly(self, size):
        self.peak = max(self.peak, self.now + size)
        if self.now + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {self.now + size} bytes")

    def _note(self, storage):
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        grown = storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.now += grown
        if grown > 0:
            self.use_briefly(0)

    def _forget(self, key):
        self.now -= self._sizes.pop(key)
