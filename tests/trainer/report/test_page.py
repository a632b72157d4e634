"""The report as headless Chromium shows it."""

import math
from dataclasses import replace

import pytest

from heldout.checkpointing.atomic import replacing
from heldout.trainer.errors import RunError
from heldout.trainer.report.page import write_report
from heldout.trainer.tracking.lineage import Branch, Lineage, Origin
from heldout.trainer.tracking.scores import scores_folder
from heldout.trainer.validation.documents import DocumentStore
from tests.trainer.report.screen import drawn, names, rows, words
from tests.trainer.report.synthetic import amend, append, blended, drifting, train_record, write_run
from tests.trainer.tracking.records import blend, steering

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


def shifted(changes):
    """Three documents with a mean loss of 3, all moved by the change at each step."""
    return {step: [2 + change, 3 + change, 4 + change] for step, change in changes.items()}


def test_a_budget_is_a_line_that_follows_an_edit_and_decides_the_outcome(tmp_path, show):
    sets = {"code": shifted({0: 0, 5: 0.25, 10: 0.375}), "wiki": shifted({0: 0, 10: 0.125})}
    budgets = {("code", 0): 0.5, ("code", 5): 0.25, ("code", 10): 0.25, ("wiki", 10): 0.125}

    def budget(record):
        at = record.get("set"), record["step"]
        return at in budgets and {"max_regression": budgets[at]}

    page = show(amend(write_run(tmp_path / "run", sets, train_steps=10), budget))
    assert words(page.locator("td.budget")) == ["over 0.25", "within 0.125"]
    assert page.inner_text("h1 .pill") == "1 set over budget"
    limit, point = (
        page.locator(f"[data-set=wiki] i.{c}").bounding_box() for c in ("limit", "point")
    )
    assert limit["x"] + limit["width"] / 2 == pytest.approx(point["x"] + point["width"] / 2, abs=1)
    line = [[0, 5, 10], [0.5, 0.25, 0.25]]
    assert drawn(page.locator(".overlay"))[2] == ["code · budget", *line]
    assert drawn(page.locator("#budgets .chart").first)[1] == ["budget", *line]
    assert drawn(page.locator("#sets .chart").first)[1] == ["budget", line[0], [3.5, 3.25, 3.25]]
    assert page.locator(".shares, details").count() == 0
    page.check("#show-change")
    page.wait_for_function("document.querySelector('#sets .chart').data.at(-1).y[0] === 0.5")


def test_three_runs_show_the_change_beside_the_share_that_bought_it(tmp_path, show):
    def run(name, change, train, budget=None):
        run_dir = write_run(tmp_path / name, {"code": shifted({0: 0, 10: change})}, train_steps=0)
        append(amend(run_dir, lambda _: budget and {"max_regression": budget}), train)
        return run_dir

    decision = steering(4, 0.1, 0.35, out_of_reach=True, reason="No share is <b>enough</b>.")
    page = show(
        run("none", 1.0, [blended(10, web=1.0)]),
        run("fixed", 0.5, [blended(10, web=0.9, replay=0.1)], 0.25),
        run("steered", 0.125, [decision, blended(10, web=0.65, replay=0.35)], 0.25),
    )
    changes, shares = page.locator("#budgets .chart").all()
    assert [y for _, _, y in drawn(changes)] == [[0, 1], [0, 0.5], [0, 0.125], [0.25, 0.25]]
    assert drawn(shares) == [
        ["none", [0, 10], [0, 0]],
        ["fixed", [0, 10], [0.1, 0.1]],
        ["steered", [0, 4, 10], [0.1, 0.35, 0.35]],
    ]
    assert shares.evaluate("c => c.data.every(t => t.line.shape === 'hv')")
    assert changes.bounding_box()["y"] == shares.bounding_box()["y"]
    assert words(page.locator(".outcomes li")) == [
        "none ended at +1.0000",
        "fixed over 0.25 ended at +0.5000",
        "steered within 0.25 ended at +0.1250",
        "none 0.0% on average",
        "fixed 10.0% on average",
        "steered 25.0% on average",
    ]
    assert len(drawn(page.locator("#training .shares"))) == 5
    assert "not an unbiased test" in page.inner_text("#budgets .lead")
    assert words(page.locator(".alert")) == [
        "steered: code's budget was out of reach at step 4. No share is <b>enough</b>."
    ]
    assert rows(page, "budgets") == []
    page.click("summary")
    assert rows(page, "budgets") == [
        "4 code replay 10.0% → 35.0% raise out of reach No share is <b>enough</b>."
    ]


def test_stages_and_branches_are_marked_with_their_names_as_text(tmp_path, show):
    plain = write_run(tmp_path / "a", {}, train_steps=10)
    branch = write_run(tmp_path / "b", {}, train_steps=0)
    shares = {"web": 0.5, "<i>books": 0.5}
    append(branch, [blended(3, web=1.0), blend(6, **shares), blended(10, **shares)])
    Lineage(branches=[Branch(step=3, parent=tmp_path / "<b>a")]).write(branch)
    for runs, suffix in [((plain, branch), " (b)"), ((branch,), "")]:
        chart = show(*runs).locator(".shares")
        drawn(chart)
        assert chart.evaluate("c => c.layout.shapes.map(s => s.x0)") == [3, 6]
        labels = chart.locator(".annotation-text").all_text_contents()
        assert labels == [f"branch from <b>a{suffix}", f"stage 2{suffix}"]
    assert chart.locator(".legendtext").all_text_contents() == list(shares)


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


@pytest.mark.parametrize("steps", [(0,), (0, 10), (10,)])
def test_changes_are_measured_from_an_earlier_baseline(tmp_path, show, steps):
    first = write_run(tmp_path / "one", {"old name": shifted({0: 0})}, train_steps=0)
    changes = {step: 0.25 if step != steps[-1] else 0.5 for step in steps}
    second = write_run(tmp_path / "two", {"code": shifted(changes)}, train_steps=steps[-1])

    def from_first(record):
        delta = changes[record["step"]] if "set" in record else None
        interval = {"delta": delta, "delta_low": delta, "delta_high": delta}
        return delta and interval | {"max_regression": 0.75}

    amend(second, from_first)
    [scored] = DocumentStore(first).baseline().values()
    DocumentStore(second).replace_baseline([replace(scored, fingerprint="code//bytes")])
    Lineage(baseline_from="runs/<i>one", baseline=Origin(model=None)).write(second)

    page = show(second)
    assert rows(page, "overview") == [
        "code +0.5000 +0.5000 to +0.5000 worse 3.000 → 3.500 within 0.75"
    ]
    for section in ("overview", "documents"):
        assert "from the baseline of runs/<i>one" in page.inner_text(f"#{section} .lead")
    assert drawn(page.locator("#sets .chart"))[1] == ["budget", list(steps), [3.75] * len(steps)]
    assert page.locator("#documents .value").all_inner_texts() == ["+0.500"] * 3
    assert words(show(first, second).locator("#overview .lead"))[0].endswith(
        "one is measured since step 0; two is measured from the baseline of runs/<i>one."
    )
