import pytest

from heldout.data.tokens.tokenizer import load_tokenizer
from tests.images import FAMILIES, write_processor


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of each family's processor."""
    folder = tmp_path_factory.mktemp("processors")
    for family in FAMILIES:
        write_processor(folder / family, family)
    return {family: folder / family for family in FAMILIES}


@pytest.fixture(scope="session")
def qwen(models):
    return load_tokenizer(str(models["qwen3_5"]))
