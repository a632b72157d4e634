"""Opens pages in headless Chromium, and fails on any script error or request."""

import shutil
from unittest.mock import patch

import pytest

from heldout.trainer.report.page import write_report
from tests.shortcuts import charting_library

NO_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(autouse=True, scope="module")
def whole_reports():
    with patch("heldout.trainer.report.page.charting_library", charting_library):
        yield


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=NO_NETWORK)


@pytest.fixture(scope="module")
def tab(browser):
    """A page and its problems. Tests share it, as a new one takes seconds to compile Plotly."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda sent: sent.is_navigation_request() or problems.append(sent.url))
    return page, problems


@pytest.fixture
def page(tab):
    page, problems = tab
    problems.clear()
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(media="null")
    page.mouse.move(0, 0)
    yield page
    page.goto("about:blank")
    assert not problems


@pytest.fixture
def show(page):
    def show(*run_dirs):
        page.goto(write_report(run_dirs).as_uri())
        return page

    return show
