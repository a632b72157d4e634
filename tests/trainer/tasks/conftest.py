import datasets
import pytest

from tests.trainer.tasks.harness import tiny_model


@pytest.fixture(autouse=True)
def private_offline_datasets(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model_with_bos(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), adds_bos=True)
