import gc
import os
import signal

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


def pytest_collection_finish():
    gc.freeze()  # each run collects garbage, which is slow with all of torch to walk through


@pytest.fixture(autouse=True, scope="session")
def token_cache_of_shared_fixtures(tmp_path_factory):
    """A module's fixtures are set up before any test's own."""
    os.environ["HELDOUT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def private_token_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HELDOUT_CACHE", str(tmp_path_factory.mktemp("cache")))


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that need CUDA")


def pytest_configure(config):
    if not config.getoption("gpu"):  # the other tests' ranks are CPU processes, wherever they run
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    items[:] = [i for i in items if bool(i.get_closest_marker("gpu")) == config.getoption("gpu")]
