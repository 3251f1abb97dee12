import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from tests.analysis.stores import HOSTILE, edited


@pytest.fixture
def report(command, tmp_path):
    def write(store, *arguments):
        outcome = command("report", store, "--out", tmp_path / "report.html", *arguments)
        assert (outcome.status, outcome.out) == (0, f"{tmp_path / 'report.html'}\n")
        return tmp_path / "report.html"

    return write


def body(path):
    return path.read_text().partition("<main>")[2].partition("</main>")[0]


def figures(path, name):
    found = re.findall(rf'data-name="{name}".*?application/json">(.*?)</script>', body(path), re.DOTALL)
    return [{trace.get("name"): trace for trace in json.loads(text)["data"]} for text in found]


def test_the_report_opens_with_the_answer_and_draws_the_front_of_pareto(report, command, stores):
    path = report(stores.grid, "--within", 100)

    ids = re.findall(r'<section id="(\w+)"', body(path))
    assert ids == ["answer", "trade_off", "effects", "heat_maps", "cases", "failures", "flips", "cost"]
    assert "accept_threshold=0.5" in body(path).partition("</section>")[0]
    front = [row["tpf"] for row in command("pareto", stores.grid, "--format", "json").rows if row["task"] == "sums"]
    _, of_sums, _ = figures(path, "score-tpf")  # each task, and their mean
    assert of_sums["Front"]["x"] == pytest.approx(sorted(set(front)), abs=1e-4)
    assert len(of_sums["Not finished"]["x"]) == 1
    assert "&lt;b&gt;broke" in body(path)


def test_published_points_go_with_their_task_and_their_speed(report, stores, tmp_path):
    (tmp_path / "p.csv").write_text("method,task,tpf,tokens_per_second,accuracy\nA,Other-CoT,2,30,75\nB,MATH,3,40,20\n")

    path = report(stores.both, "--points", tmp_path / "p.csv")

    for name, speed in (("score-tpf", 2), ("score-output_tokens_per_s", 30)):
        (traces,) = figures(path, name)
        drawn = [(t["x"], t["y"]) for t in traces.values() if t.get("legendgroup") == "published"]
        assert drawn == [([speed], [75])]


def test_a_run_that_has_only_begun_has_a_report(report, stores, tmp_path):
    store = edited(stores.grid, tmp_path / "s", lambda row: row.update(status="partial", score=None, tpf=None))
    for path in store.glob("runs/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"finished_at": None, "outcome": None}))

    assert "no answer yet" in body(report(store))
    assert "no answer yet" in body(report(edited(store, tmp_path / "empty", lambda row: False)))


def test_a_simulated_store_says_so(report, stores):
    assert "made up" in body(report(stores.simulated))


@pytest.fixture
def page():
    """Fails the test on any console error, and on any request but for the file itself."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("install chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=quiet).new_page(offline=True)
        faults = []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "blob:", "data:")) or faults.append(r.url))
        yield page
        assert faults == []


def visit(page, path):
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-state=ready]", timeout=120_000)


@pytest.mark.slow
def test_in_a_browser_figures_draw_and_save_and_the_table_sorts(page, report, stores):
    visit(page, report(stores.grid))
    page.select_option("[data-switch=panel]", label="sums")
    page.wait_for_selector("body[data-state=ready]")

    assert page.locator("figure:visible").count() == page.locator("figure:visible .js-plotly-plot").count() == 4
    with page.expect_download() as download:
        page.locator("figure:visible button").first.click()
    assert "Tokens per forward" in "".join(ElementTree.parse(download.value.path()).getroot().itertext())
    for first in ("0.9", "0.5"):
        page.get_by_role("button", name="accept_threshold").click()
        assert page.locator("#cases td").nth(2).inner_text() == first
    page.fill("#cases input", "partial")
    assert page.locator("#cases tbody tr").count() == 1


@pytest.mark.slow
def test_in_a_browser_model_output_and_labels_stay_text(page, report, stores, tmp_path):
    label = "<a href='https://x.invalid'>link</a>"
    (tmp_path / "p.csv").write_text(f"method,tpf,score\n{label},2,50\n")

    visit(page, report(stores.both, "--points", tmp_path / "p.csv"))

    assert page.evaluate("window.hacked") is None
    assert page.locator("main img, main a, main i").count() == 0
    assert HOSTILE in page.locator("#flips").text_content()
    assert label in page.locator("#trade_off .legend").first.text_content()
