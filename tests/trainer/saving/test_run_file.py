import json
from pathlib import Path

import pytest

from heldout.trainer.saving.run_file import parse_run
from tests import runs

RELEASED = sorted(Path(runs.__file__).with_name("fixtures").rglob("run.json"))


def test_every_released_file_is_read_as_it_is():
    assert RELEASED
    for path in RELEASED:
        assert parse_run(path.read_bytes()) == json.loads(path.read_bytes())


@pytest.mark.parametrize(
    "change", [{"identity": {}}, {"behaviour": "2"}, {"revisions": ["x"]}, {"baseline": 1}]
)
def test_a_value_of_the_wrong_type_is_refused_by_its_key(change):
    text = json.dumps(json.loads(RELEASED[0].read_bytes()) | change)
    with pytest.raises(ValueError, match=next(iter(change))):
        parse_run(text.encode())
