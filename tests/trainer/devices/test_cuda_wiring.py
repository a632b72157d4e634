"""The CUDA branches on the meta device, whose tensors have no values.

So anything that would wait for a GPU raises here, and a host tensor that strays among the device's
can be seen.
"""

from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from heldout.data.rows.synced_loader import Replicas, SyncedLoader
from heldout.trainer import Recipe, RunError, TrainState, devices
from heldout.trainer.devices import cuda
from heldout.trainer.engine.backoff import Backoff
from heldout.trainer.inference.inference import Inference
from heldout.trainer.inference.likelihoods import LikelihoodWork
from heldout.trainer.inference.requests import Continuation, Decoding, Prompt
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.parallel.world import World
from heldout.trainer.setup.engines import start_engine
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from heldout.trainer.tracking.console import Console
from heldout.trainer.training.meter import Meter
from heldout.trainer.training.step import Stepper
from heldout.trainer.training.streams import FileStream
from heldout.trainer.validation.schedule import Schedule
from heldout.trainer.validation.scoring import Scorer
from heldout.trainer.validation.sets import LoaderSet
from tests.runs import tiny
from tests.stand_in.allocations import run_and_watch
from tests.stand_in.gpu import stand_in_gpu

pytestmark = pytest.mark.slow


class Strict(TorchDispatchMode):
    """Refuses what a GPU would refuse, or would wait for. Notes the operators that ran on it."""

    def __init__(self):
        super().__init__()
        self.ran, self.uploads = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = run_and_watch(self, function, args, kwargs or {})
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in tree_leaves((given, result)) if isinstance(x, torch.Tensor)):
            self.ran.add(function.overloadpacket.__name__)
            if function.namespace == "heldout":  # the list of tiles is meant to be on the host
                assert [x.ndim for x in given if x.is_cpu] == [1]
            elif any(x.is_cpu and x.ndim for x in given):
                assert function is torch.ops.aten._to_copy.default, f"{function} mixes devices"
                assert kwargs.get("non_blocking"), "this copy waits for the device"
                self.uploads += 1
        return result


@contextmanager
def autocast_on_meta():
    """torch has none for this device. Casting the linear layers is all that the decoder needs."""
    linear, enabled_now = F.linear, [False]

    @contextmanager
    def autocast(device_type, dtype=None, enabled=True):
        enabled_now.append(enabled)
        yield
        enabled_now.pop()

    def cast_linear(*tensors):
        return linear(*(x.bfloat16() if enabled_now[-1] and x is not None else x for x in tensors))

    with (
        patch.object(torch, "autocast", autocast),
        patch.object(torch, "is_autocast_enabled", lambda device=None: enabled_now[-1]),
        patch.object(torch, "get_autocast_dtype", lambda device: torch.bfloat16),
        patch.object(F, "linear", cast_linear),
    ):
        yield


@pytest.fixture
def skip_spikes():
    return False


@pytest.fixture(params=[(9, 0), (7, 5)], ids=["H100", "T4"])
def rig(request, tmp_path, skip_spikes):
    training = {"compile": False, "micro_batch_size": 3, "log_interval": 3}
    training["skip_spikes"] = skip_spikes
    values = tiny(tmp_path, model={"hidden_size": 32}, training=training)
    with ExitStack() as stack:
        gpu = stack.enter_context(stand_in_gpu("meta", capability=request.param))
        stack.enter_context(autocast_on_meta())
        world = World(devices.of(torch.device("meta")), timedelta(minutes=1))
        job = plan_job(Recipe.model_validate(values), 1, UserParts(), training=True)
        engine = start_engine(job, Mesh(world, job.layout), None)
        gpu.pinned = 0  # `Strict` counts uploads only from here on
        yield job, engine, gpu, stack.enter_context(Strict())


def fixed(plan, engine):
    return Backoff(plan, None, None, engine.mesh.world, None)


@pytest.mark.parametrize("skip_spikes", [False, True])
def test_updates_wait_for_the_device_only_at_a_log_point(rig):
    job, engine, gpu, strict = rig
    state = TrainState()
    stream = FileStream(job.blending, state, job.train_plan, 0)
    stream.follow(state)
    backoff = fixed(job.train_plan, engine)
    stepper = Stepper(job.recipe.training, engine, stream, backoff, Meter(1, 1), 0)

    assert stepper.step(state) == stepper.step(state) == []

    flash = {"_varlen_attn", "_varlen_attn_backward"}
    tiles = {"attend_in_tiles", "attend_in_tiles_backward"}
    assert strict.ran & (flash | tiles) == (flash if gpu.capability >= (8, 0) else tiles)
    assert {"_foreach_norm", "_fused_adamw_"} <= strict.ran
    assert strict.uploads == gpu.pinned > 0 and gpu.waits == 0
    with pytest.raises(RuntimeError, match="meta tensor"):
        stepper.step(state)


@pytest.mark.parametrize("kind", ["files", "loader"])
def test_a_round_waits_for_the_device_only_for_its_sums(rig, kind):
    job, engine, gpu, strict = rig
    loader = SyncedLoader(
        [torch.ones(20, 9).long()], "own", Replicas(), local_batch_size=8, seq_len=16
    )
    sets = job.sets if kind == "files" else [LoaderSet("own", Schedule(), None, loader)]
    backoff = fixed(job.eval_plan, engine)
    scorer = Scorer(engine, backoff, Console(enabled=False), lambda: False, mix_sets=True)

    with patch.object(World, "sum_on_first", return_value=None) as summed:
        scores = scorer.score(sets, {})

    assert list(scores) == [entry.name for entry in sets]
    (call,) = summed.call_args_list
    assert call.args[0].is_meta and strict.uploads == gpu.pinned > 0 and gpu.waits == 0


def test_a_rank_takes_the_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setattr(cuda, "cuda", node := Mock(**{"device_count.return_value": 2}))
    with patch.dict("os.environ", LOCAL_RANK="1") as environment:
        assert devices.of_this_rank() == cuda.Cuda(torch.device("cuda", 1))
        node.set_device.assert_called_once_with(1)
        assert environment["NCCL_RUNTIME_CONNECT"] == "0"
        environment["LOCAL_RANK"] = "2"
        with pytest.raises(RunError, match="this node has 2 GPU"):
            devices.of_this_rank()


def test_likelihoods_do_not_wait_for_the_device_between_passes(rig):
    _, engine, gpu, strict = rig
    tokens = np.arange(12, dtype=np.int32)
    work = LikelihoodWork(
        engine, [Continuation(tokens + i // 2, tokens[i : i + 2]) for i in range(6)]
    )
    with engine.scoring():
        for done in (2, 4, 6):
            work.step(16)
            assert work.done == done
    assert "_log_softmax" in strict.ran and strict.uploads == gpu.pinned and not gpu.waits


def test_generation_reads_from_the_device_once_for_each_token(rig):
    job, engine, gpu, strict = rig
    sampled = Decoding(0.5, top_k=5, top_p=0.9, min_p=0.1, repetition_penalty=1.1)
    tokens = np.arange(4, dtype=np.int32)
    prompts = [Prompt(tokens, 2), Prompt(tokens[:1], 4, decoding=sampled)]
    inference = Inference(engine, fixed(job.train_plan, engine), lambda: False)
    reads = []

    def read(tensor):
        reads.append(len(tensor))
        return torch.ones(tensor.shape, dtype=tensor.dtype)

    with patch.object(torch.Tensor, "cpu", read):
        assert inference.generate(prompts, str, lambda *_: None) == [[1] * 2, [1] * 4]
    assert reads == [1, 2, 2, 1, 1]  # the first pass measures the cache
    assert strict.uploads == gpu.pinned and not gpu.waits
