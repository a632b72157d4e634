"""Searching a report of many sets, opening its hidden rows, and the address that holds the view."""

import pytest

from heldout.trainer.report.page import write_report
from tests.trainer.report.screen import drawn, names, on_screen, rows, settle, words
from tests.trainer.report.synthetic import amend, drifting, write_run

pytestmark = pytest.mark.slow

ODD_NAME = "a&all=1 #c++ 100% <b>é"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Sets 00 to 29 change by -0.15 to +0.14, and set-20 has a budget."""
    sets = {f"set-{i:02}": drifting((i - 15) / 100, steps=(0, 100)) for i in range(30)}
    sets[ODD_NAME] = drifting(0.005, steps=(0, 100))
    run_dir = write_run(tmp_path_factory.mktemp("view") / "run", sets)
    amend(run_dir, lambda record: record.get("set") == "set-20" and {"max_regression": 0.5})
    return write_report([run_dir]).as_uri()


@pytest.fixture
def report(page, address):
    page.goto(address)
    return page


def view(page):
    switches = page.is_checked("#show-all"), page.is_checked("#show-change")
    return page.input_value("#filter"), switches, names(page, "overview"), names(page, "sets")


def type_in_search(page, text):
    """Uses the mouse and the keyboard, as Playwright's own `fill` may scroll the page."""
    box = page.locator("#filter").bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    page.keyboard.type(text)
    settle(page)


def test_back_and_forward_restore_the_view_and_the_place(report):
    report.fill("#filter", "set-1")
    first = view(report)
    assert first[2] == [f"set-{i}" for i in range(19, 9, -1)]
    report.click("nav >> text=Sets")
    assert view(report) == first and on_screen(report.locator("#sets h2"))
    report.fill("#filter", "")
    report.check("#show-all")
    report.check("#show-change")
    second = view(report)
    assert len(second[2]) == 31

    report.go_back()
    settle(report)
    assert view(report) == first and on_screen(report.locator("h1"))
    report.go_forward()
    settle(report)
    assert view(report) == second and on_screen(report.locator("#sets h2"))


def test_the_view_survives_a_visit_to_another_page(report, tmp_path):
    report.check("#show-all")
    report.fill("#filter", "set-12")
    (tmp_path / "other.html").write_text("<p>Another page")
    report.goto((tmp_path / "other.html").as_uri())
    report.go_back()
    assert view(report) == ("set-12", (True, False), ["set-12"], ["set-12"])


def test_a_shared_address_opens_the_same_view(report):
    report.fill("#filter", ODD_NAME)
    report.click("nav >> text=Sets")
    report.check("#show-change")
    shared = report.url
    report.goto("about:blank")
    report.goto(shared)
    assert view(report) == (ODD_NAME, (False, True), [ODD_NAME], [ODD_NAME])
    assert on_screen(report.locator("#sets h2"))
    assert drawn(report.locator("#sets .chart:visible")) == [["run", [0, 100], [0, 0.005]]]


def test_an_address_that_is_typed_in_is_followed(report, address):
    report.goto(f"{address}#coverage&find=set-12")
    settle(report)
    assert names(report, "coverage") == ["set-12"] and on_screen(report.locator("#coverage h2"))
    report.goto(f"{address}#training")
    settle(report)
    assert report.input_value("#filter") == "" and on_screen(report.locator("#training h2"))


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize(
    ("reading", "shown"),
    [
        ("sets", "sets"),
        ("documents", "documents"),
        ("training", "overview"),
        ("budgets", "overview"),
    ],
)
def test_typing_while_scrolled_down_keeps_the_matches_in_view(report, width, reading, shown):
    report.set_viewport_size({"width": width, "height": 667})
    report.locator(f"#{reading} .card").last.evaluate(
        "e => [...e.closest('section').querySelectorAll('.card:not([data-extra])')].at(-1)"
        ".scrollIntoView()"
    )
    type_in_search(report, "set-1")
    match = report.locator(f"#{shown} [data-set]:visible").first
    assert on_screen(match)
    place = match.bounding_box()["y"]
    type_in_search(report, "")
    report.keyboard.press("End")
    report.keyboard.type("2")
    settle(report)
    assert names(report, shown) == ["set-12"]
    assert match.bounding_box()["y"] == pytest.approx(place, abs=1)


def test_a_name_that_is_not_there_says_so_and_a_correction_returns_to_the_section(report):
    report.click("nav >> text=Coverage")
    type_in_search(report, "set-12<b>")
    notice = report.get_by_text("No set matches")
    assert notice.inner_text() == "No set matches “set-12<b>”." and on_screen(notice)
    assert words(report.locator("h2:visible, nav a:visible")) == ["Training", "Training"]
    assert report.locator("table:visible, .overlay:visible").count() == 0
    for _ in "<b>":
        report.keyboard.press("Backspace")
    assert notice.count() == 0
    assert on_screen(report.locator("#coverage [data-set=set-12]"))


def test_change_by_step_shows_the_matches_in_the_colours_of_their_rows(report):
    chart = report.locator(".overlay")
    featured = drawn(chart)
    assert len(featured) == 14  # both ends, and set-20 with its budget
    report.fill("#filter", "2")
    matches = [*range(29, 19, -1), 12, 2]
    assert drawn(chart) == [
        *([f"set-{i:02}", [0, 100], [0, pytest.approx((i - 15) / 100)]] for i in matches),
        ["set-20 · budget", [0, 100], [0.5, 0.5]],
    ]
    lines = chart.locator(".legend path").evaluate_all(
        "e => e.map(e => getComputedStyle(e).stroke)"
    )
    dots = report.locator("#overview .dot:visible").evaluate_all(
        "e => e.map(e => getComputedStyle(e).backgroundColor)"
    )
    assert lines[:12] == dots and len(set(dots)) == 12

    report.fill("#filter", "set-")
    name, _, changes = drawn(chart)[-1]
    assert name == "18 other sets"
    assert changes[1::3] == pytest.approx([(i - 15) / 100 for i in range(23, 5, -1)])
    report.fill("#filter", "")
    assert drawn(chart) == featured


def test_a_click_on_the_legend_hides_a_line_and_its_band(report):
    report.fill("#filter", "set-12")
    chart = report.locator(".overlay")
    drawn(chart)
    for count in (0, 2):
        chart.locator(".legendtext").click()
        assert chart.locator(".scatterlayer .trace").count() == count


@pytest.mark.parametrize("section", ["overview", "coverage"])
def test_a_row_counts_the_hidden_sets_and_opens_them_in_place(report, section):
    shown = rows(report, section)
    assert [row.split()[0] for row in shown[5:10]] == ["set-24", "3", "set-20", "15", "set-05"]
    assert shown[8] == "15 more sets Show all"
    more, above = (report.locator(f"#{section} {s}").last for s in (".more", "[data-set=set-20]"))
    more.scroll_into_view_if_needed()
    place = above.bounding_box()["y"]
    more.click()
    settle(report)
    assert len(rows(report, section)) == len(names(report, section)) == 31
    assert above.bounding_box()["y"] == pytest.approx(place, abs=1)
    assert report.is_checked("#show-all") and report.url.endswith("#all=1")


@pytest.mark.parametrize("section", ["sets", "documents"])
def test_cards_that_are_hidden_are_counted_too(report, section):
    assert words(report.locator(f"#{section} .more")) == ["18 more sets Show all"]
    report.click(f"#{section} .more")
    assert len(names(report, section)) == 31
