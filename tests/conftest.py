import gc
import os
import signal
import tempfile

import pytest
from hypothesis import settings

# Before any test imports a library that would otherwise call home or listen beyond loopback.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    COMET_AUTO_LOG_ENV_DETAILS="false",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_DISABLE_AUTO_LOGGING="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

# Under nohup, every process that a test starts would ignore SIGHUP too. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

pytest_plugins = ["tests.disks", "tests.hub"]


def pytest_collectstart():
    gc.disable()  # importing torch and transformers makes millions of objects, and little garbage


def pytest_collection_finish():
    gc.freeze()  # each run collects garbage, which is slow with all of torch to walk through
    gc.enable()


@pytest.fixture(autouse=True, scope="module")
def frozen_survivors():
    """What a module's tests imported or cached would slow every later collection too."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def shortcuts_taken(request):
    from tests import shortcuts  # here, as xdist's controller has no need of torch

    if not request.config.getoption("gpu"):
        shortcuts.take()


@pytest.fixture(autouse=True, scope="session")
def token_caches(tmp_path_factory):
    """The folder of every token cache. Fixtures that tests share have one cache between them."""
    folder = tmp_path_factory.mktemp("caches")
    os.environ["HELDOUT_CACHE"] = tempfile.mkdtemp(dir=folder)
    return folder


@pytest.fixture(autouse=True)
def private_token_cache(token_caches, monkeypatch):
    monkeypatch.setenv("HELDOUT_CACHE", tempfile.mkdtemp(dir=token_caches))


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that need CUDA")
    parser.addoption("--all", action="store_true", help="also run the tests marked exhaustive")


def pytest_configure(config):
    if not config.getoption("gpu"):  # the other tests' ranks are CPU processes, wherever they run
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path, config):
    """The quick subset does not even import a file whose tests are all slow."""
    if config.getoption("markexpr") == "not slow" and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text("utf-8") or None
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    items[:] = [i for i in items if bool(i.get_closest_marker("gpu")) == config.getoption("gpu")]
