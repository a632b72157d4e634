"""The report as headless Chromium shows it."""

import math

import pytest

from heldout.checkpointing.atomic import replacing
from heldout.trainer.errors import RunError
from heldout.trainer.report.page import write_report
from heldout.trainer.tracking.scores import scores_folder
from tests.trainer.report.screen import drawn, names, rows, words
from tests.trainer.report.synthetic import append, drifting, shifted, train_record, write_run

pytestmark = pytest.mark.slow


def test_first_screen_says_what_improved_and_what_was_forgotten(tmp_path, show):
    # Ten changes each of c - 0.1, c and c + 0.1: the interval is c ± 2.0452 × 0.01516 = c ± 0.0310.
    sets = {
        name: {0: [2, 3, 4] * 10, 10: [1.9 + change, 3 + change, 4.1 + change] * 10}
        for name, change in {"wiki": -0.5, "news": 0.02, "code": 0.3}.items()
    }
    page = show(write_run(tmp_path / "run", sets, train_steps=10))
    assert page.inner_text("h1") == "1 set improved, 1 got worse, 1 unclear"
    assert rows(page, "overview") == [
        "code +0.3000 +0.2690 to +0.3310 worse 3.000 → 3.300",
        "news +0.0200 −0.0110 to +0.0510 unclear 3.000 → 3.020",
        "wiki −0.5000 −0.5310 to −0.4690 better 3.000 → 2.500",
    ]
    code, _, wiki = (bar.bounding_box() for bar in page.locator("#overview .bar").all())
    assert wiki["x"] + wiki["width"] == pytest.approx(code["x"], abs=1)
    assert wiki["width"] == pytest.approx(code["width"] * 5 / 3, abs=1)
    assert page.locator(".overlay").bounding_box()["y"] < 500
    assert drawn(page.locator(".overlay"))[2] == ["wiki", [0, 10], [0, -0.5]]

    assert drawn(page.locator("#sets .chart").first) == [["run", [0, 10], [3, 3.3]]]
    page.check("#show-change")
    page.wait_for_function("document.querySelector('#sets .chart').data.at(-1).y[1] === 0.3")
    assert rows(page, "coverage")[0] == "code 10 3.3000 27.11 – 30 of 30 4 of 4 3,000 0.50"


def test_the_documents_that_moved_most_are_quoted_with_their_lines(tmp_path, show):
    page = show(write_run(tmp_path / "run", {"news": {0: [2, 3, 4], 10: [1.95, 3.05, 4.15]}}))
    assert words(page.locator("#documents article")) == [
        "+0.150 news.jsonl:3 100 tokens Text 2 of news.",
        "+0.050 news.jsonl:2 100 tokens Text 1 of news.",
        "−0.050 news.jsonl:1 100 tokens Text 0 of news.",
    ]


def test_a_verdict_allows_for_the_number_of_sets_and_the_interval_does_not(tmp_path, show):
    # 1,000 changes of c ± 0.1 have a standard error of 0.1 / √999, so c = 0.009 is 2.84 of them.
    def moved(change):
        return {0: [3, 3] * 500, 10: [2.9 + change, 3.1 + change] * 500}

    row = "code +0.0090 +0.0028 to +0.0152 {} 3.000 → 3.009"
    page = show(write_run(tmp_path / "alone", {"code": moved(0.009)}))
    assert rows(page, "overview") == [row.format("worse")]

    sets = {f"same-{i}": moved(0) for i in range(48)} | {"code": moved(0.009), "wiki": moved(-0.1)}
    page = show(write_run(tmp_path / "among-many", sets))
    assert rows(page, "overview")[0] == row.format("unclear")
    assert page.inner_text("h1") == "1 set improved, none got worse, 49 unclear"
    assert "corrected for 50 comparisons" in page.inner_text("#overview .correction")
    assert "Plain 95% interval Corrected verdict" in words(page.locator("#overview thead"))[0]


def test_a_set_that_was_scored_afterwards_is_shown_at_its_own_steps(tmp_path, show):
    run_dir = write_run(tmp_path / "run", {"wiki": shifted({0: 0, 5: -0.25, 10: -0.5})})
    write_run(scores_folder(run_dir), {"late": shifted({0: 0, 8: 0.25})}, train_steps=0)
    page = show(run_dir)
    assert rows(page, "overview")[0] == (
        "late last scored at step 8 +0.2500 +0.2500 to +0.2500 worse 3.000 → 3.250"
    )
    assert drawn(page.locator(".overlay")) == [
        ["late", [0, 8], [0, 0.25]],
        ["wiki", [0, 5, 10], [0, -0.25, -0.5]],
    ]
    assert words(page.locator("#documents [data-set=late] article"))[0] == (
        "+0.250 late.jsonl:3 100 tokens Text 2 of late."
    )


def test_a_second_writer_leaves_the_trainers_unfinished_report_alone(tmp_path):
    run_dir = write_run(tmp_path / "run", {"wiki": drifting(0.1)})
    with replacing(run_dir / "report.html") as file:
        file.write(b"the trainer's")
        assert "wiki" in write_report([run_dir], writer="score").read_text("utf-8")
    assert (run_dir / "report.html").read_text() == "the trainer's"


def test_two_runs_are_headed_by_which_is_better_on_how_many_sets(tmp_path, show):
    # Both runs improve on every set, so their own changes would not tell them apart.
    def run(name, gaps, spread=0.1):
        after = {s: [2 + gap - spread, 2 + gap + spread] * 15 for s, gap in gaps.items()}
        return write_run(tmp_path / name, {s: {0: [3, 3] * 15, 10: after[s]} for s in gaps})

    plain = run("plain", dict.fromkeys("abcde", 0), spread=0)
    replay = run("<i>replay", {"a": -0.5, "b": -0.4, "c": 0.3, "d": 0.01})
    page = show(plain, replay)
    headline = "<i>replay is better on 2 sets, plain on 1, 1 unclear, 1 not paired"
    assert words(page.locator("h1")) == [headline]
    # Changes of 0.3 ± 0.1 in 30 documents: the interval is 0.3 ± 2.0452 × 0.1 / √29.
    assert (
        rows(page, "comparison")[0] == "c <i>replay +0.3000 +0.2620 to +0.3380 worse 2.000 → 2.300"
    )
    assert words(page.locator("#overview header h3"))[0] == "plain: 5 sets improved, none got worse"
    assert words(show(replay, plain).locator("h1")) == [headline]

    twin, other = run("twin", dict.fromkeys("abcde", 0)), run("other", {"z": 0})
    assert words(show(plain, twin, other).locator("h1")) == [
        "Neither plain nor twin is clearly better on any set, 5 unclear, 1 not paired",
        "plain and other could not be compared on any set",
    ]


def test_runs_are_paired_only_where_the_set_and_tokenizer_match(tmp_path, show):
    first = write_run(tmp_path / "a", {"wiki": {5: [2, 3, 4] * 10}, "code": {5: [1, 2]}})
    second = write_run(tmp_path / "b", {"wiki": {9: [2.4, 3.5, 4.6] * 10}})
    edited = write_run(tmp_path / "c", {"wiki": {5: [2, 3, 4]}}, content="edited")
    retokenised = write_run(tmp_path / "d", {"wiki": {5: [2, 3, 4]}}, tokenizer="other")
    paired, *unpaired = rows(show(first, second, edited, retokenised), "comparison")
    assert paired == "wiki b step 9 against 5 +0.5000 +0.4690 to +0.5310 worse 3.000 → 3.500"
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
    assert names(page, "overview") == ends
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
    group = {"kind": "group", "set": "all", "average": "macro", "documents": 200}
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


def test_a_set_that_missed_the_last_round_says_when_it_was_scored(tmp_path, show):
    sets = {"removed": {0: [1], 5: [3]}, "kept": {0: [2], 5: [2], 9: [1]}}
    assert rows(show(write_run(tmp_path / "run", sets)), "overview") == [
        "removed last scored at step 5 +2.0000 – unclear 1.000 → 3.000",
        "kept −1.0000 – unclear 2.000 → 1.000",
    ]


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


def test_skipped_updates_are_counted_and_marked_and_not_taken_for_a_broken_run(tmp_path, show):
    run_dir = write_run(tmp_path / "run", {}, train_steps=0)
    totals = {2: 0, 4: 1, 6: 1, 8: 3}
    records = [train_record(step) | {"skipped": total} for step, total in totals.items()]
    records[1]["loss"] = math.nan
    append(run_dir, records)
    page = show(run_dir)
    assert page.inner_text(".facts").endswith(" · 3 updates skipped")
    chart = page.locator("#training .chart").first
    assert [steps for _, steps, _ in drawn(chart)] == [[2, 6, 8], [4, 8]]
    assert chart.evaluate("c => c.data[1].customdata") == [1, 2]
    assert chart.locator(".annotation-text").count() == 0
