import torch
from torch.overrides import TorchFunctionMode

from heldout.checkpointing.store import CheckpointStore
from tests.checkpointing.saving import tensors_at


class LateDevice(TorchFunctionMode):
    """While it is entered, a non-blocking copy happens only at `synchronize`, as on a GPU."""

    def __init__(self):
        super().__init__()
        self.buffers, self.started, self.events = [], [], []

    def host_buffer(self, like):
        self.buffers.append(torch.full_like(like, torch.nan))
        return self.buffers[-1]

    def synchronize(self):
        self.events.append("synchronize")
        while self.started:
            buffer, source = self.started.pop()
            buffer.copy_(source)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and kwargs == {"non_blocking": True}:
            self.events.append("copy")
            self.started.append(args)
            return args[0]
        return function(*args, **(kwargs or {}))


def store_on(device, root, background=True):
    return CheckpointStore(root, None, keep_last=None, background=background, device=device)


def test_a_background_save_waits_once_for_its_copies_before_it_returns(tmp_path):
    with LateDevice() as device:
        store = store_on(device, tmp_path)
        store.save(1, tensors_at(1), {})
    assert device.events == ["copy", "copy", "synchronize"]
    loaded = tensors_at(0)
    store.newest().load(loaded, None)
    torch.testing.assert_close(loaded, tensors_at(1), rtol=0, atol=0)


def test_buffers_come_from_the_device_and_are_reused_while_they_fit(tmp_path):
    device = LateDevice()
    store = store_on(device, tmp_path)
    for step, weight in enumerate([torch.ones(2), torch.zeros(2), torch.ones(3)]):
        store.save(step, {"weight": weight}, {})
    store.save(3, {"weight": torch.full([3], 2.0, dtype=torch.float64)}, {})
    store.wait()
    assert [buffer.tolist() for buffer in device.buffers] == [[0, 0], [1, 1, 1], [2, 2, 2]]


def test_a_synchronous_save_keeps_no_copy(tmp_path):
    device = LateDevice()
    store_on(device, tmp_path, background=False).save(1, tensors_at(1), {})
    assert device.buffers == []
