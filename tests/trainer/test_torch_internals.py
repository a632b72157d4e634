"""What each private name of torch must do. After an upgrade, look here first."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode

from heldout.trainer import torch_internals as internals
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
NOT_TORCH = {"_asdict", "_replace", "_exit", "_attn_implementation"}  # the last is transformers'
NOT_TORCH |= {"_index", "_yaml_loader"}  # the harness's, to read a task without running its code
# transformers', to read and write its files without a whole model in memory
NOT_TORCH |= {"_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"}
NOT_TORCH |= {"_init_weights", "_auto_class"}


def private_names(source):
    """Those that a file takes from elsewhere, so not the ones that it reaches through `self`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                names = []
            case ast.Attribute(attr=name):
                names = [name]
            case ast.Import() | ast.ImportFrom():
                names = re.findall(r"\w+", ast.unparse(node))
            case ast.Constant(value=str(text)) if re.fullmatch(r"(torch\.|_torch)[\w.]+", text):
                names = text.split(".")
            case _:
                names = []
        yield from (name for name in names if re.fullmatch(r"_[A-Za-z]\w*|__create\w+", name))


@pytest.mark.slow
def test_no_other_module_uses_a_private_name_of_torch():
    found = {
        str(path.relative_to(ROOT)): names
        for folder in ("trainer", "data", "checkpointing")
        for path in (ROOT / folder).rglob("*.py")
        if (names := set(private_names(path.read_text("utf-8"))) - NOT_TORCH)
    }
    assert found.pop("trainer/torch_internals.py") >= {
        *("_assert_async", "_pytree", "_internal", "_torchdynamo_orig_callable", "_apply")
    }
    assert found == {}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(function)
        return function(*args, **(kwargs or {}))


def test_sdpa_and_varlen_attention_each_run_one_of_the_attention_operators():
    on_cpu = torch.ones(1, 2, 4, 8)
    flat = torch.ones(4, 2, 8, dtype=torch.bfloat16, device="meta")
    offsets = torch.empty(2, dtype=torch.int32, device="meta")
    with Operators() as sdpa:
        F.scaled_dot_product_attention(on_cpu, on_cpu, on_cpu, torch.zeros(4, 4))
    with Operators() as varlen:
        varlen_attn(flat, flat, flat, offsets, offsets, 4, 4)
    kept = set(internals.ATTENTION_OPERATORS)
    assert len(sdpa.seen & kept) == len(varlen.seen & kept) == 1


def test_the_cpus_attention_kernel_takes_the_log_sums_that_it_is_given():
    query, key, value = torch.tensor([1.0, 0, 8]).view(3, 1, 1, 1, 1)
    output, log_sums = internals.cpu_attention(query, key, value, torch.full((1, 1), 3.0), 1.0)
    assert (output.item(), log_sums.item()) == (8, 3)
    # With a second score like its own, the key has a weight of 1/2, whose slope is 1/4.
    halved = output / 2, torch.full_like(log_sums, 2).log()
    gradients = internals.cpu_attention_backward(query, query, key, value, *halved, None, 1.0)
    assert [gradient.item() for gradient in gradients] == pytest.approx([0, 2, 0.5], abs=1e-5)


def test_varlen_attentions_backward_pass_gives_a_gradient_for_each_input():
    query, key = (torch.empty(n, 2, 8, dtype=torch.bfloat16, device="meta") for n in (4, 6))
    offsets = torch.empty(2, dtype=torch.int32, device="meta")
    log_sums = torch.empty(2, 4, device="meta")
    arguments = query, key, key, query, log_sums, offsets, offsets, 4, 6
    found = internals.varlen_attention_backward(query, *arguments, scale=1.0, window_size=(2, 0))
    assert [len(gradient) for gradient in found] == [4, 6, 6]


def test_an_assertion_on_the_device_fails_with_its_message_and_reads_no_value():
    internals.assert_on_device(torch.tensor(True), "unused")
    internals.assert_on_device(torch.tensor(False, device="meta"), "reading this would raise")
    with pytest.raises(RuntimeError, match="out of range"):
        internals.assert_on_device(torch.tensor(False), "out of range")


def test_norms_are_of_each_whole_tensor():
    tensors = [torch.tensor([3.0, -4.0]), torch.full((2, 2), 6.0)]
    assert [float(norm) for norm in internals.norms(tensors)] == [5, 12]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_multiplies_matrices():
    left, right = torch.tensor([[1.0, 2, 3], [4, 5, 6]]), torch.tensor([[1.0], [10], [100]])
    assert internals.onednn_matmul(left, right).tolist() == [[321], [654]]


def test_a_tensor_marked_as_varying_is_compiled_once_for_all_lengths():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (3, 5, 8):
        internals.mark_length_as_varying(x := torch.ones(length))
        assert double(x).sum() == 2 * length
    assert len(graphs) == 1


def test_only_a_compiled_function_has_an_uncompiled_one():
    def plain(x):
        return x + 1

    assert internals.uncompiled(torch.compile(plain, backend="eager")) is plain
    assert internals.uncompiled(plain) is internals.uncompiled(torch.no_grad()(plain)) is None


def _finish_a_sum():
    mesh, x = init_device_mesh("cpu", (2,)), torch.full((2,), dist.get_rank() + 1.0)
    parts = DTensor.from_local(x.requires_grad_(), mesh, [Partial()])
    pending = parts.redistribute(mesh, [Replicate()], async_op=True).to_local()
    was_pending = type(pending) is not torch.Tensor
    (other,), named = internals.finish_collectives(((7,), {"x": pending}))
    named["x"].sum().backward()
    return was_pending, type(named["x"]), named["x"].tolist(), x.grad.tolist(), other


@pytest.mark.slow
def test_a_pending_collective_becomes_a_plain_tensor_that_keeps_its_gradient():
    assert run_ranks(2, _finish_a_sum) == [(True, torch.Tensor, [3, 3], [1, 1], 7)] * 2


def _reduce_alone():
    group, value = dist.new_group(backend=internals.fake_backend()), torch.ones(1)
    if dist.get_rank() == 0:  # a real collective would wait for the other rank
        dist.all_reduce(value, group=group)
    return group.size(), value.item()


@pytest.mark.slow
def test_a_collective_of_the_fake_backend_waits_for_nobody():
    assert run_ranks(2, _reduce_alone) == [(2, 1), (2, 1)]


def _count_rows():
    def rows(module, ids):
        mine = torch.tensor([float(len(module.weight.to_local()))])
        return DTensor.from_local(mine, ids.device_mesh, [Partial()])

    style = internals.RowwiseWithForward(rows, input_layouts=Replicate())
    table = parallelize_module(nn.Embedding(5, 2), init_device_mesh("cpu", (2,)), style)
    return len(table.weight.to_local()), table(torch.tensor([0])).item()


@pytest.mark.slow
def test_a_rowwise_style_shards_the_rows_and_runs_the_given_forward():
    assert run_ranks(2, _count_rows) == [(3, 5), (2, 5)]


def test_recomputed_function_that_keeps_a_tensor_compiles_whole_and_keeps_it_once():
    kept = []

    def keeping(x):
        kept.append(x.sin())
        return kept[-1] * x

    def recomputed(x):
        return torch.utils.checkpoint.checkpoint(keeping, x, use_reentrant=False)

    x = torch.tensor(0.5, requires_grad=True)
    with internals.side_effects_run_once():
        y = torch.compile(recomputed, backend="aot_eager", fullgraph=True)(x)
    (y + kept[0]).backward()
    assert len(kept) == 1
    torch.testing.assert_close(x.grad, x.sin() + x.cos() * (x + 1))
