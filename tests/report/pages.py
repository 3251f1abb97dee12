"""Writing a report, reading its file, and opening it in Chromium."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest


@pytest.fixture
def report(command, tmp_path):
    def write(store, *arguments):
        outcome = command("report", store, "--out", tmp_path / "report.html", *arguments)
        assert (outcome.status, outcome.out) == (0, f"{tmp_path / 'report.html'}\n")
        return tmp_path / "report.html"

    return write


def body(path):
    return path.read_text().partition("<main>")[2].partition("</main>")[0]


def drawn(path, name):
    found = re.findall(rf'data-name="{name}[-"].*?application/json">(.*?)</script>', body(path), re.DOTALL)
    return list(map(json.loads, found))


def figures(path, name):
    return [{trace.get("name"): trace for trace in figure["data"]} for figure in drawn(path, name)]


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session, since Playwright holds this thread's event loop while it lasts."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("install chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=quiet)


@contextmanager
def watched(browser, **device):
    """Fails the test on any console error, and on any request but for the file itself."""
    with browser.new_page(offline=True, **device) as page:
        faults = []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "blob:", "data:")) or faults.append(r.url))
        yield page
        assert faults == []


@pytest.fixture
def page(browser):
    with watched(browser) as page:
        yield page


@pytest.fixture
def phone(browser):
    with watched(browser, viewport={"width": 375, "height": 800}, is_mobile=True, has_touch=True) as page:
        yield page


def visit(page, path):
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-state=ready]", timeout=120_000)
