import resource
import sys
import weakref

import pytest
import torch

from heldout.trainer import RunError, find_batch_size
from heldout.trainer.engine.config import BatchConfig
from heldout.trainer.engine.search import is_out_of_memory, policy_of
from tests.memory import data_bytes, limit_to
from tests.ranks import run_ranks


def fits_up_to(limit, tried=None):
    def attempt(size):
        if tried is not None:
            tried.append(size)
        if size > limit:
            raise torch.OutOfMemoryError(f"at {size}")

    return attempt


@pytest.mark.parametrize(("limit", "found"), [(128, 128), (100, 92), (50, 46), (40, 36), (20, 19)])
def test_the_search_takes_a_tenth_off_and_tries_the_size_it_returns(limit, found):
    tried = []
    assert find_batch_size(fits_up_to(limit, tried), 128) == found == tried[-1]


def test_the_factor_comes_from_the_recipe():
    assert find_batch_size(fits_up_to(50), 128, policy_of(BatchConfig(backoff_factor=0.5))) == 32


def test_a_policy_gets_the_failed_size_and_the_exception():
    seen = []

    def policy(size, error):
        seen.append((size, str(error)))
        return size - 3

    assert find_batch_size(fits_up_to(5), 10, policy) == 4
    assert seen == [(10, "at 10"), (7, "at 7")]


@pytest.mark.parametrize("size", [8, 9, 0, 2.5, None])
def test_a_policy_that_does_not_shrink_to_a_whole_number_is_an_error(size):
    with pytest.raises(RunError, match="whole number from 1 to 7"):
        find_batch_size(fits_up_to(1), 8, lambda *_: size)


@pytest.mark.parametrize(
    "settings",
    [
        {"backoff_policy": "no_such_module:f"},
        {"backoff_policy": "math:no_such_function"},
        {"backoff_policy": "math:pi"},
        {"backoff_policy": "math:pow", "backoff_factor": 0.5},
    ],
)
def test_a_bad_policy_in_the_recipe_is_refused_by_key(settings):
    with pytest.raises(RunError, match=r"^training\.backoff_policy"):
        policy_of(BatchConfig(**settings))


def test_when_one_sample_does_not_fit_the_error_says_what_to_try():
    tried = []
    with pytest.raises(RunError, match="activation_checkpointing"):
        find_batch_size(fits_up_to(0, tried), 3)
    assert tried == [3, 2, 1]


def test_other_errors_pass_through_untouched():
    error = RuntimeError("an illegal memory access was encountered")

    def attempt(size):
        raise error

    with pytest.raises(RuntimeError) as raised:
        find_batch_size(attempt, 8)
    assert raised.value is error


def test_a_real_allocation_failure_is_recognised_even_when_wrapped():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    wrapper = RuntimeError("stage 1 failed")
    assert not is_out_of_memory(wrapper)
    wrapper.__cause__ = raised.value
    assert is_out_of_memory(wrapper)


def _error_from_calling_until_memory_ends():
    def call():
        call()

    sys.setrecursionlimit(10**7)
    limit_to(data_bytes() + 2**22)
    try:
        call()
    except Exception as error:
        limit_to(resource.RLIM_INFINITY)
        return error


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux counts it")
def test_running_out_in_a_function_call_is_recognised():
    [error] = run_ranks(1, _error_from_calling_until_memory_ends)
    assert is_out_of_memory(error)
    assert not is_out_of_memory(SystemError("bad argument to internal function"))


@pytest.mark.parametrize("source", ["CUDA error", "CUDA driver error", "Triton Error [CUDA]"])
def test_running_out_outside_the_allocator_is_recognised(source):
    assert is_out_of_memory(RuntimeError(f"{source}: out of memory"))
    assert not is_out_of_memory(RuntimeError(f"{source}: invalid argument"))


@pytest.mark.parametrize(
    ("detail", "recognised"),
    [
        ("Failed to CUDA calloc 10485760 bytes", True),
        ("Failed to CUDA calloc async 8 bytes", True),
        ("Failed to CUDA malloc 2097152 bytes", True),
        ("Cuda failure 2 'out of memory'", True),
        ("Cuda failure 'out of memory'", True),
        ("Failed to CUDA host alloc 9641984 bytes", False),  # no micro-batch would change that
        ("Cuda failure 1 'invalid argument'", False),
    ],
)
def test_nccl_running_out_is_recognised(detail, recognised):
    message = f"ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{detail}"
    assert is_out_of_memory(torch.distributed.DistBackendError(message)) is recognised


def test_a_failed_attempts_tensors_are_freed_before_the_next():
    earlier = []

    def attempt(size):
        assert all(reference() is None for reference in earlier)
        activations = torch.zeros(size)
        earlier.append(weakref.ref(activations))
        fits_up_to(2)(size)

    assert find_batch_size(attempt, 4) == 2
