"""The report on paper and on narrow screens."""

import pytest

from heldout.trainer.report.page import write_report
from tests.trainer.report.screen import cut_off, drawn, settle
from tests.trainer.report.synthetic import amend, append, blended, drifting, write_run
from tests.trainer.tracking.records import steering

pytestmark = pytest.mark.slow

LONG = "the_pile_deduplicated_validation_split_pubmed_central_full_text_articles"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Two runs with every kind of column, and long names that have nowhere to break."""
    folder = tmp_path_factory.mktemp("layout")

    def run(name, seed):
        sets = {f"{LONG}_{i}": drifting((i - 7) / 10, seed=seed + i) for i in range(14)}
        run_dir = write_run(folder / name, sets, train_steps=0)
        amend(run_dir, lambda record: record["set"].endswith("_13") and {"max_regression": 0.125})
        decision = steering(50, 0.1, 0.35) | {"set": f"{LONG}_13"}
        append(run_dir, [decision, blended(100, **{LONG: 0.65, "replay": 0.35})])
        return run_dir

    return write_report([run("lr3e4_cosine_warmup2000_batch512_seed1", 0), run("b", 99)]).as_uri()


@pytest.mark.parametrize("width", [1280, 375])
def test_printing_draws_every_chart_at_the_width_of_the_paper(page, address, width):
    page.set_viewport_size({"width": width, "height": 600})
    page.goto(address)
    settle(page)
    charts = page.locator(".chart:visible")
    assert page.locator("#training .main-svg").count() == 0
    # This runs after the page's own listener, and before the browser takes the page as it is.
    page.evaluate(
        """addEventListener("beforeprint", () => {
            const charts = [...document.querySelectorAll(".chart")].filter(c => c.clientWidth);
            window.printed = charts.map(c => [
                c.querySelectorAll(".scatterlayer .trace path").length,
                c.querySelector(".main-svg")?.width.baseVal.value,
            ]);
            window.closedTables = document.querySelectorAll("details:not([open])").length;
        })"""
    )
    assert page.pdf(format="A4").startswith(b"%PDF")
    lines, widths = zip(*page.evaluate("printed"), strict=True)
    assert len(lines) == charts.count() == 20 and all(lines)
    assert page.evaluate("closedTables") == 0 and page.locator("details[open]").count() == 0

    drawn(charts.first)
    assert charts.first.evaluate("c => c.layout.width === c.clientWidth")  # the screen's again

    page.set_viewport_size({"width": 718, "height": 1047})  # A4 within its margins
    page.emulate_media(media="print")
    settle(page)
    assert charts.evaluate_all("all => all.map(c => c.clientWidth)") == pytest.approx(widths, abs=2)
    assert cut_off(page) == []


@pytest.mark.parametrize("width", [320, 375, 768, 1050, 1280])
def test_nothing_is_cut_off_with_long_names(page, address, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(address)
    page.locator("summary").first.click()
    for section in ("overview", "budgets", "sets", "training"):
        chart = page.locator(f"#{section} .chart:visible").last
        drawn(chart)
        assert chart.locator(".nsewdrag").bounding_box()["width"] > 150
    assert cut_off(page) == []
    assert page.locator(".overlay .legendtext").first.inner_text().startswith(f"{LONG}_13 · lr3e4")
    assert page.locator("#overview .track").first.bounding_box()["width"] >= 120
    assert page.locator("nav").bounding_box()["height"] < 120


def test_charts_follow_a_phone_that_is_turned(page, address):
    page.set_viewport_size({"width": 800, "height": 375})
    page.goto(address)
    chart = page.locator(".overlay")
    drawn(chart)
    page.set_viewport_size({"width": 375, "height": 800})
    drawn(chart)
    assert chart.locator(".main-svg").first.bounding_box()["width"] == chart.bounding_box()["width"]
