"""Each attention path against one document at a time, written out with exponentials."""

from contextlib import nullcontext
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from heldout.trainer import Batch, devices
from heldout.trainer.model import document_bounds as planning
from heldout.trainer.model.attention import attend_in_documents, document_bounds
from heldout.trainer.model.kv_cache import CachedAttention, CacheUse, KVCache
from heldout.trainer.model.masked_attention import AttentionOptions
from heldout.trainer.model.tree_attention import TreeAttention
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.model.dense_attention import CASES, HEADS, Problem, one_document

LENGTHS = [[1, 40, 9, 50], [100], [70, 30]]  # documents in each row; they cross the tiles
PATHS = {
    "cpu": nullcontext,
    "flash": partial(stand_in_gpu, exact_flash=True),
    "old-gpu": partial(stand_in_gpu, capability=(7, 5)),
}


@pytest.fixture
def small_tiles(monkeypatch):
    for name, size in {"FEWEST_TILE_QUERIES": 8, "MOST_TILE_QUERIES": 16}.items():
        monkeypatch.setattr(planning, name, size)
    monkeypatch.setattr(planning, "MOST_TILE_KEYS", 24)


def attended(problem, attend=attend_in_documents):
    bounds = document_bounds(problem.positions, problem.offsets, problem.options.window, None)
    return attend(*problem.inputs[:3], bounds, problem.options._replace(window=None))


def assert_attends(problem, tolerance, attend=attend_in_documents):
    output, expected = attended(problem, attend).cpu().double(), problem.expected()
    torch.testing.assert_close(output, expected, rtol=0, atol=tolerance)
    ours, theirs = problem.gradients(output), problem.gradients(expected)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", PATHS)
def test_attention_stays_inside_a_document_and_its_window(small_tiles, path, case):
    with PATHS[path]() as gpu:
        assert_attends(Problem(LENGTHS, **CASES[case]), 1e-12)
    if gpu:
        assert bool(gpu.launches) == (path == "flash" and "softcap" not in CASES[case])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lower_precision_only_rounds(device, dtype, tolerance, case):
    assert_attends(Problem([[1, 140, 9, 150], [300]], device, dtype, **CASES[case]), tolerance)


@pytest.mark.parametrize("path", PATHS)
def test_under_autocast_the_output_has_the_values_dtype(path):
    problem = Problem(LENGTHS, dtype=torch.float32, sinks=True)
    problem.inputs[2] = problem.inputs[2].bfloat16()
    with PATHS[path](), torch.autocast("cpu", torch.bfloat16):
        output = attended(problem)
        gradients = problem.gradients(output)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(
        gradients, problem.gradients(problem.expected()), rtol=0.08, atol=0.08
    )


@pytest.mark.slow
@pytest.mark.parametrize("how", ["eager", "recomputed", "compiled"])
def test_dropout_drops_the_same_weights_forward_and_backward(small_tiles, how):
    problem = Problem([[64]], value_dim=64, dropout=0.25, sinks=True)
    query, key, value, _ = problem.inputs
    attend = attend_in_documents
    if how != "eager":
        attend = lambda *given: checkpoint(attend_in_documents, *given, use_reentrant=False)  # noqa: E731
    if how == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with torch.no_grad():  # so that the output is the weights themselves
        value.copy_(torch.eye(64)[:, None])
    output = attended(problem, attend)
    kept = output[0].transpose(0, 1) != 0
    assert kept.sum() / (HEADS * 64 * 65 / 2) == pytest.approx(0.75, abs=0.03)
    assert not kept[0].equal(kept[1]) and not attended(problem, attend).equal(output)
    expected = one_document(query[0], key[0], value[0], problem.options, kept.double() / 0.75)
    torch.testing.assert_close(output[0], expected)
    torch.testing.assert_close(problem.gradients(output), problem.gradients(expected))


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_new_documents_need_no_new_compilation(small_tiles, path):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    attend = torch.compile(attend_in_documents, backend=counter, fullgraph=True)
    with PATHS[path]():
        for lengths in ([[10, 50], [3, 57]], [[60], [60]], [[1] * 60] * 2, [[58, 2], [60]]):
            problem = Problem(lengths, dtype=torch.float32, sinks=True, window=40)
            assert_attends(problem, 1e-5, attend)
    assert counter.frame_count == 1


def scores_computed(lengths, window=None):
    problem = Problem([lengths])
    tiles = document_bounds(problem.positions, problem.offsets, window, None).tiles.view(-1, 7)
    return int(((tiles[:, 3] - tiles[:, 2]) * (tiles[:, 5] - tiles[:, 4])).sum())


def test_keys_that_no_query_of_a_tile_sees_are_skipped():
    assert scores_computed([8192]) == 8192 * (8192 + 512) // 2
    assert scores_computed([512] * 16) == 8192 * 512
    assert scores_computed([8192], window=128) < 8192 * (512 + 128)


def peak_bytes(length, **case):
    """Counted by the allocator, which sees inside the operators."""
    problem = Problem([[length]], dtype=torch.float32, **case)
    with torch.profiler.profile(profile_memory=True) as profile:
        problem.gradients(attended(problem))
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "case"), [("cpu", {}), ("old-gpu", {}), ("flash", {"softcap": 2.0, "dropout": 0.1})]
)
def test_memory_is_linear_in_the_rows_length(monkeypatch, path, case):
    monkeypatch.setattr(planning, "MOST_TILE_QUERIES", 128)
    monkeypatch.setattr(planning, "MOST_TILE_KEYS", 256)
    with PATHS[path]():
        short, long = (peak_bytes(length, **case) for length in (512, 2048))
    # Sixteen tensors like the queries. A mask of one byte for each pair would be more by itself.
    assert (long - short) / (2048 - 512) < 16 * HEADS * 8 * 4


@pytest.mark.parametrize(
    ("limit", "launches"), [(65_535, [(7, 100)]), (3, [(3, 40), (3, 100), (1, 30)])]
)
def test_each_launch_is_told_its_own_longest_document(monkeypatch, limit, launches):
    monkeypatch.setattr(planning, "DOCUMENTS_PER_LAUNCH", limit)
    with stand_in_gpu(exact_flash=True) as gpu:
        assert_attends(Problem(LENGTHS, window=30), 1e-12)
    assert gpu.launches == launches


@pytest.mark.slow
@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_more_documents_than_one_launch_can_take(device):
    with stand_in_gpu() if device == "stand-in" else nullcontext():
        location = "cpu" if device == "stand-in" else device
        positions = torch.arange(2).repeat(70, 1000)  # 70,000 documents of two tokens
        offsets = Batch(positions, positions, positions, positions).offsets()
        bounds = document_bounds(positions.to(location), offsets, None, None)
        value = torch.randint(8, (70, 2000, 1, 8)).to(location, torch.bfloat16).requires_grad_()
        alike = torch.zeros_like(value)  # so that each token averages those that it sees
        output = attend_in_documents(alike, alike, value, bounds, AttentionOptions())
        output.sum().backward()
    assert output[:, 0::2].equal(value[:, 0::2])
    assert output[:, 1::2].equal((value[:, 0::2] + value[:, 1::2]) / 2)
    assert (value.grad[:, 0::2] == 1.5).all() and (value.grad[:, 1::2] == 0.5).all()


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_prompt_and_its_next_token_from_the_cache_attend_as_one_document(case):
    problem, device = Problem([[80]], **CASES[case]), devices.of(torch.device("cpu"))
    cache, outputs = KVCache(slots=1, length=90), []
    for columns, continued in ((torch.arange(79), 0), (torch.tensor([79]), 1)):
        prompt = columns[continued:]
        tree = TreeAttention(prompt, torch.full_like(prompt, len(prompt)), device)
        writes = torch.arange(len(columns)), torch.zeros_like(columns), columns
        cached = CachedAttention(
            columns[None], columns, tree, CacheUse(cache, continued, 80, writes)
        )
        inputs = (x[:, columns] for x in problem.inputs[:3])
        outputs.append(cached.attend("layer", *inputs, problem.options))
    torch.testing.assert_close(torch.cat(outputs, 1), problem.expected(), rtol=0, atol=1e-12)
