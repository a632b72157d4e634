"""The report's budgets, shares, stages and baselines, as headless Chromium shows them."""

from dataclasses import replace

import pytest

from heldout.trainer.tracking.lineage import Branch, Lineage, Origin
from heldout.trainer.validation.documents import DocumentStore
from tests.trainer.report.screen import drawn, rows, words
from tests.trainer.report.synthetic import amend, append, blended, shifted, write_run
from tests.trainer.tracking.records import blend, steering

pytestmark = pytest.mark.slow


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
