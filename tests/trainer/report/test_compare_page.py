"""The page of `heldout compare`, as headless Chromium shows it."""

import math

import numpy as np
import pytest

from heldout.trainer.report.compare_page import write_comparison
from heldout.trainer.validation.comparison import ComparedSet
from heldout.trainer.validation.statistics import NO_SCORES, DocumentScores
from tests.trainer.report.screen import cut_off, names, rows, words

pytestmark = pytest.mark.slow


def compared(name, difference, verdict, unit="nats_per_token", **fields):
    """Documents 4, 7 and 9, of sizes 10, 20 and 10, move by the difference and -1, 0 and +1."""
    sizes = np.array([10, 20, 10])
    changes = DocumentScores(np.array([4, 7, 9]), (difference + np.arange(-1, 2)) * sizes, sizes)
    record = {"kind": "comparison", "set": name, "unit": unit, "a": 2.0, "b": 2 + difference}
    record |= {"difference": difference, "difference_stderr": 0.02, "verdict": verdict}
    record |= {"difference_low": difference - 0.1, "difference_high": difference + 0.1}
    record |= {"documents": 3, "size": 40} | fields
    return ComparedSet(record, changes, lambda i: (f"{name}.jsonl", i + 1, f"<i>Text {i}"))


def skipped(name):
    nulls = ["a", "b", "difference", "difference_stderr", "difference_low", "difference_high"]
    record = compared(name, 0, "unclear", documents=0, size=0, note="no shared text").record
    return ComparedSet(record | dict.fromkeys(nulls), NO_SCORES, lambda _: (None, None, ""))


@pytest.fixture
def compare(page, tmp_path):
    def compare(sets, models=("base", "<b>tuned")):
        write_comparison(tmp_path / "compare.html", models, sets)
        page.goto((tmp_path / "compare.html").as_uri())
        return page

    return compare


def test_each_set_has_its_difference_its_verdict_and_the_documents_that_moved(compare):
    page = compare(
        [
            compared("chat", -0.5, "better", note="the <closing> tokens are left out"),
            compared("news", 0.125, "unclear"),
            compared("code", 0.25, "worse", "bits_per_byte"),
            compared("math", -0.25, "better"),
        ]
    )
    assert page.inner_text("h1") == "<b>tuned is better on 2 sets, base on 1, 1 unclear"
    assert "corrected for 4 comparisons" in page.inner_text(".correction")
    assert words(page.locator("#comparison h3")) == ["Nats per token", "Bits per byte"]
    assert rows(page, "comparison") == [
        "news 3 documents, 40 tokens +0.1250 +0.0250 to +0.2250 unclear 2.000 → 2.125",
        "math 3 documents, 40 tokens −0.2500 −0.3500 to −0.1500 better 2.000 → 1.750",
        "chat 3 documents, 40 tokens; the <closing> tokens are left out "
        "−0.5000 −0.6000 to −0.4000 better 2.000 → 1.500",
        "code 3 documents, 40 bytes +0.2500 +0.1500 to +0.3500 worse 2.000 → 2.250",
    ]
    assert words(page.locator("#documents [data-set=code] .grid > div")) == [
        "Worse in B 2 documents +1.250 code.jsonl:10 10 bytes <i>Text 9 "
        "+0.250 code.jsonl:8 20 bytes <i>Text 7",
        "Better in B 1 document −0.750 code.jsonl:5 10 bytes <i>Text 4",
    ]


def test_sets_without_a_usable_difference_are_shown_as_such(compare):
    alone = dict.fromkeys(["difference_stderr", "difference_low", "difference_high"])
    one = compared("one", -1.0, "unclear", documents=1, **alone)
    page = compare([skipped("none"), one, compared("nan", math.nan, "unclear")])
    assert page.inner_text("h1").endswith("on any set, 1 unclear, 1 non-finite, 1 not paired")
    assert rows(page, "comparison") == [
        "nan 3 documents, 40 tokens NaN – non-finite 2.000 → NaN",
        "one 1 document, 40 tokens −1.0000 – unclear 2.000 → 1.000",
        "none no shared text – – – → –",
    ]
    assert names(page, "documents") == ["nan", "one"]
    page = compare([skipped("none")])
    assert page.inner_text("h1") == "base and <b>tuned could not be compared on any set"
    assert page.locator("#documents").count() == 0


def test_many_sets_can_be_searched_on_a_phone(compare, page):
    page.set_viewport_size({"width": 375, "height": 700})
    sets = [compared(f"{'long' * 20}-{i}", i / 10, "worse") for i in range(1, 21)]
    compare([*sets, compared("code", 0.5, "worse", "bits_per_byte")], ("org/" + "base" * 20, "b"))
    assert rows(page, "comparison")[6] == "8 more sets Show all"
    assert cut_off(page) == []
    page.fill("#filter", "-11")
    assert names(page, "comparison") == names(page, "documents") == [f"{'long' * 20}-11"]
    assert words(page.locator("#comparison h3:visible")) == ["Nats per token"]
    page.fill("#filter", "absent")
    assert page.get_by_text("No set matches").is_visible()
