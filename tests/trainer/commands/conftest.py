import pytest

from tests.runs import train
from tests.trainer.commands.scoring import pair


@pytest.fixture
def runs(tmp_path):
    """A trained run that has the set `late`, and the same one without."""
    whole, values = pair(tmp_path)
    train(values)
    return whole, values
