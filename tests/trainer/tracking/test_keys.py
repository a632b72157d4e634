import posixpath
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.trainer.tracking.keys import points, safe_name
from tests.trainer.tracking.records import KEYS, train
from tests.trainer.tracking.task_records import task

NAMES = st.text(min_size=1, max_size=120).filter(str.isprintable)


@pytest.mark.parametrize("name", ["wiki", "0", "PubMed", "c4.en-v2_1", "日本語"])
def test_plain_names_stay_as_they_are(name):
    assert safe_name(name) == name


def test_awkward_names_get_distinct_keys():
    names = [*KEYS, *list(KEYS.values())[1:], "Wiki", "a/b", "a_b", ".", "..", "x" * 99, "x" * 98]
    assert len({safe_name(name, ignores_case=True).casefold() for name in names}) == len(names)
    assert {name: safe_name(name) for name in KEYS} == KEYS


@given(NAMES, NAMES)
def test_any_names_give_keys_within_every_dashboard_s_limits(name, aux):
    record = {"kind": "validation", "step": 1, "set": name, "aux": {aux: 1.0}}
    [(key, _, _)] = points(record)
    assert re.fullmatch(r"validation/[\w.\-]+/aux/[\w.\-]+", key)
    assert len(key) <= 100 and posixpath.normpath(key) == key


def test_nested_numbers_are_mirrored_without_being_listed():
    record = train(2) | {"aux": {"z": 0.25}, "sources": {"web": {"loss": None, "epochs": 1.5}}}
    nested = {point for point in points(record) if point.key.count("/") > 1}
    assert nested == {
        ("train/aux/z", 2, 0.25),
        ("train/sources/web/epochs", 2, 1.5),
        ("by_samples/train/loss", 32, 3.75),
    }


def test_the_test_set_and_groups_have_keys_of_their_own():
    records = [
        {"kind": kind, "step": 5, "set": "test", "loss": 1.0}
        for kind in ("test", "validation", "group")
    ]
    keys = [point.key for record in records for point in points(record)]
    assert keys == ["test/loss", "validation/test/loss", "group/test/loss"]


@given(st.lists(NAMES, min_size=2, max_size=4), st.sampled_from(["task", "group"]))
def test_any_task_s_names_give_keys_within_every_dashboard_s_limits(names, kind):
    record = task("/".join(names), kind=kind, consumed_train_samples=16)
    keys = [point.key for point in points(record)]
    assert len(keys) == 11 and max(map(len, keys)) <= 100
    assert all(re.fullmatch(r"[\w.\-/]+", key) and posixpath.normpath(key) == key for key in keys)
