"""The report as headless Chromium shows it."""

import math
import shutil

import pytest

from heldout.trainer.errors import RunError
from heldout.trainer.report.page import write_report
from tests.trainer.report.synthetic import append, drifting, train_record, write_run

pytestmark = pytest.mark.slow

NO_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=NO_NETWORK)


@pytest.fixture
def show(browser):
    page, problems = browser.new_page(offline=True, viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda sent: sent.is_navigation_request() or problems.append(sent.url))

    def show(*run_dirs):
        page.goto(write_report(run_dirs).as_uri())
        return page

    yield show
    page.close()
    assert not problems


def rows(page, section):
    shown = page.locator(f"#{section} tbody tr:visible").all_inner_texts()
    return [" ".join(row.split()) for row in shown]


def drawn(chart):
    """The lines that Plotly drew, without their bands."""
    chart.scroll_into_view_if_needed()
    chart.locator(".main-svg").first.wait_for()
    return chart.evaluate("c => c.data.filter(t => !t.fill).map(t => [t.name, t.x, t.y])")


def test_first_screen_says_what_improved_and_what_was_forgotten(tmp_path, show):
    # Changes of c - 0.1, c and c + 0.1: the interval is c ± 4.3027 × 0.1 / √3 = c ± 0.2484.
    sets = {
        name: {0: [2, 3, 4], 10: [1.9 + change, 3 + change, 4.1 + change]}
        for name, change in {"wiki": -0.5, "news": 0.05, "code": 0.3}.items()
    }
    page = show(write_run(tmp_path / "run", sets, train_steps=10))
    assert page.inner_text("h1") == "1 set improved, 1 got worse, 1 unclear"
    assert rows(page, "overview") == [
        "code +0.3000 +0.0516 to +0.5484 worse 3.000 → 3.300",
        "news +0.0500 −0.1984 to +0.2984 unclear 3.000 → 3.050",
        "wiki −0.5000 −0.7484 to −0.2516 better 3.000 → 2.500",
    ]
    code, _, wiki = (bar.bounding_box() for bar in page.locator("#overview .bar").all())
    assert wiki["x"] + wiki["width"] == pytest.approx(code["x"], abs=1)
    assert wiki["width"] == pytest.approx(code["width"] * 5 / 3, abs=1)
    assert page.locator(".overlay").bounding_box()["y"] < 500
    assert drawn(page.locator(".overlay"))[2] == ["wiki", [0, 10], [0, -0.5]]

    assert drawn(page.locator("#sets .chart").first) == [["run", [0, 10], [3, 3.3]]]
    page.check("#show-change")
    page.wait_for_function("document.querySelector('#sets .chart').data.at(-1).y[1] === 0.3")
    assert rows(page, "coverage")[0] == "code 10 3.3000 27.11 – 3 of 3 4 of 4 300 0.50"
    news = page.locator("#documents [data-set=news] article").all_inner_texts()
    assert [" ".join(text.split()) for text in news] == [
        "+0.150 news.jsonl:3 100 tokens Text 2 of news.",
        "+0.050 news.jsonl:2 100 tokens Text 1 of news.",
        "−0.050 news.jsonl:1 100 tokens Text 0 of news.",
    ]


def test_runs_are_paired_only_where_the_set_and_tokenizer_match(tmp_path, show):
    first = write_run(tmp_path / "a", {"wiki": {5: [2, 3, 4]}, "code": {5: [1, 2]}})
    second = write_run(tmp_path / "b", {"wiki": {9: [2.4, 3.5, 4.6]}})
    edited = write_run(tmp_path / "c", {"wiki": {5: [2, 3, 4]}}, content="edited")
    retokenised = write_run(tmp_path / "d", {"wiki": {5: [2, 3, 4]}}, tokenizer="other")
    paired, *unpaired = rows(show(first, second, edited, retokenised), "comparison")
    assert paired == "wiki b step 9 against 5 +0.5000 +0.2516 to +0.7484 worse 3.000 → 3.500"
    assert unpaired[0].startswith("c the sets differ")
    assert unpaired[1].startswith("d the tokenizers differ")
    assert unpaired[2].startswith("code b not scored in b")


def test_names_and_excerpts_stay_text(tmp_path, show):
    name, text = '<b>"a" &amp; {{ b }}</b>', "</script><!-- <img src=x> <i>&lt;</i>"
    sets = {name: drifting(0.5), "</script>": drifting(0.1)}
    page = show(write_run(tmp_path / "<u>run", sets, text=text))
    drawn(page.locator(".overlay"))
    assert page.locator("#overview th.name").all_inner_texts() == list(sets)
    assert page.locator(".overlay .legendtext").all_text_contents() == list(sets)
    assert set(page.locator("blockquote").all_inner_texts()) == {text}
    assert page.title() == "<u>run · heldout"


def test_500_sets_show_both_ends_and_can_be_searched(tmp_path, show):
    sets = {f"set-{i}": drifting((i - 250) / 100, documents=3, steps=(0, 9)) for i in range(500)}
    page = show(write_run(tmp_path / "run", sets))
    ends = [f"set-{i}" for i in [*range(499, 493, -1), *range(5, -1, -1)]]
    assert [row.split()[0] for row in rows(page, "overview")] == ends
    assert page.locator("#overview tbody:visible").last.bounding_box()["y"] < 800
    page.check("#show-all")
    assert len(rows(page, "overview")) == 500
    page.fill("#filter", "SET-321")
    [row] = rows(page, "overview")
    assert row.startswith("set-321 +0.7100")
    [(_, steps, _)] = drawn(page.locator("#sets .chart:visible"))
    assert steps == [0, 9]


def test_a_long_run_is_thinned_without_hiding_a_spike_or_a_nan(tmp_path, show):
    run_dir = write_run(tmp_path / "run", {}, train_steps=0)
    records = [train_record(step) for step in range(1, 100_001)]
    records[4242]["loss"], records[-1]["loss"] = 50.0, math.nan
    append(run_dir, records)
    page = show(run_dir)
    chart = page.locator("#training .chart").first
    [(_, steps, _)] = drawn(chart)
    assert steps == list(range(100, 100_001, 100))
    assert chart.evaluate("c => Math.max(...c.data[0].y)") == 50
    assert chart.locator(".annotation-text").text_content() == "non-finite"
    assert page.inner_text("h1") == "No set was validated"


def test_gaps_non_finite_losses_groups_and_the_test_set_are_shown_as_such(tmp_path, show):
    sets = {"nan": {0: [1, 2], 5: [math.nan, 2]}, "late": {5: [1, 2]}, "one": {0: [2], 5: [1]}}
    run_dir = write_run(tmp_path / "run", sets)
    group = {"kind": "group", "set": "all", "average": "macro"}
    append(
        run_dir,
        [
            {"kind": "validation", "step": 9, "set": "one", "loss": None},
            group | {"step": 0, "loss": 2.0, "delta": 0.0},
            group | {"step": 5, "loss": 1.5, "delta": -0.5, "delta_low": -1, "delta_high": -0.25},
            {"kind": "test", "step": 9, "set": "test", "loss": 4.0},
        ],
    )
    page = show(run_dir)
    assert page.inner_text("h1").endswith("1 unclear, 1 non-finite, 1 without a baseline")
    assert rows(page, "overview") == [
        "nan NaN – non-finite 1.500 → NaN",
        "one −1.0000 – unclear 2.000 → 1.000",
        "late nothing to compare with step 0 – – – → 1.500",
        "all group −0.5000 −1.0000 to −0.2500 better 2.000 → 1.500",
        "test test set nothing to compare with step 0 – – – → 4.000",
    ]
    assert drawn(page.locator("#sets .chart").first) == [["run", [0, 5], [1.5, None]]]


def test_a_run_without_training_shows_its_losses(tmp_path, show):
    page = show(write_run(tmp_path / "run", {"wiki": {0: [2.9, 3, 3.1]}}, train_steps=0))
    assert page.inner_text("h1") == "1 set scored"
    assert rows(page, "overview") == ["wiki 3.0000 2.7516 to 3.2484"]
    assert page.locator("#training, #documents, .overlay").count() == 0


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(RunError, match=r"no metrics\.jsonl"):
        write_report([tmp_path])


def test_every_chart_draws_each_run_at_a_readable_size(tmp_path, show):
    sets = {name: drifting(0.1) for name in ("wiki", "code", "news", "books")}
    page = show(write_run(tmp_path / "plain", sets), write_run(tmp_path / "with-replay", sets))
    charts = page.locator("#sets .chart, #training .chart").all()
    assert len(charts) == 8
    for chart in charts:
        assert [name for name, _, _ in drawn(chart)] == ["plain", "with-replay"]
        area = chart.locator(".nsewdrag").bounding_box()
        assert area["width"] > 150 and area["height"] > 90
