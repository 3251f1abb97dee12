import json
import re
import shutil
from xml.etree import ElementTree

import pytest

import raybench
from tests.analysis.stores import HOSTILE, cases_of, edited, with_failed_reference
from tests.kit.in_process import engines_in_process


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
    found = re.findall(rf'data-name="{name}".*?application/json">(.*?)</script>', body(path), re.DOTALL)
    return list(map(json.loads, found))


def figures(path, name):
    return [{trace.get("name"): trace for trace in figure["data"]} for figure in drawn(path, name)]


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


def test_each_model_has_its_answer_its_colour_and_its_reference(report, papers):
    path = report(papers.paper, "--within", 100)

    traces, _, _ = figures(path, "score-tpf")
    assert (traces["Reference"]["x"], traces["Fastest within 100 points"]["x"]) == ([1, 2], [2.4, 4.8])
    first, second = (traces[name]["marker"] for name in ("step-500", "step-4500"))
    assert first["color"] != second["color"] and first["symbol"] != second["symbol"]
    assert set(re.findall(r"([\d.]+) times as fast", body(path))) == {"2.40"}
    assert "the mean of other and sums" in body(path)


def test_each_speed_has_its_own_fastest_case(report, stores, tmp_path):
    store = edited(stores.both, tmp_path / "s", lambda row: row.update(output_tokens_per_s=600 / row["tpf"]))

    path = report(store, "--within", 100)

    for name, fastest in (("score-tpf", 256), ("score-output_tokens_per_s", 600)):
        assert figures(path, name)[0]["Fastest within 100 points"]["x"] == [fastest]


def test_no_case_is_called_the_reference_when_that_failed(report, papers, tmp_path):
    store = with_failed_reference(papers.seeds, tmp_path / "s")

    path = report(store, "--within", 100)

    (traces,) = figures(path, "score-tpf")
    assert "Reference" not in traces and "Best score" in traces
    assert "has no finished reference" in body(path) and "gainst the reference" not in body(path)


def test_an_axis_of_task_args_has_effects_and_a_menu_in_order(report, bench, in_process):
    sweep = {"backend": "simulated", "dataset_name": "infill", "dataset_limit": 4, "resources": {"engines": 1}}
    grid = {"task_args.hidden_tokens": [16, 4, 8], "accept_threshold": [0.5, 1]}
    raybench.run(sweep | {"grid": grid, "reference": {"accept_threshold": 1}}, bench.store)

    path = report(bench.store)

    assert re.findall(r"hidden_tokens=(\d+)</option>", path.read_text()) == ["4", "8", "16"]
    assert ["4", "8", "16"] in [trace["hovertext"] for trace in drawn(path, "effects")[0]["data"]]
    assert drawn(path, "heat-score") and "no finished reference" not in body(path)
    titles = [figure["layout"]["title"]["text"] for figure in drawn(path, r"[\w-]+")]
    assert all("Simulated" in title and "infill" in title for title in titles)
    assert "Hidden, in order" in body(path)


def test_a_report_is_not_written_under_the_name_of_a_figure(command, stores, tmp_path):
    outcome = command("report", stores.grid, "--out", tmp_path / "figure.pdf")
    assert outcome.status == 2 and "raybench plot" in outcome.err and not list(tmp_path.iterdir())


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

    # The trade-off, the effects, two heat maps, and the traces of six flipped samples.
    assert page.locator("figure:visible").count() == page.locator("figure:visible .js-plotly-plot").count() == 10
    with page.expect_download() as download:
        page.locator("figure:visible button").first.click()
    assert "Tokens per forward" in "".join(ElementTree.parse(download.value.path()).getroot().itertext())
    for first in ("0.9", "0.5"):
        page.get_by_role("button", name="accept_threshold").click()
        assert page.locator("#cases td").nth(6).inner_text() == first
    page.fill("#cases [type=search]", "partial")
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


def column(page, name):
    index = page.locator("#cases th").all_inner_texts().index(name)
    return page.locator(f"#cases td:nth-child({index + 1})").all_inner_texts()


@pytest.mark.slow
def test_in_a_browser_the_table_follows_the_menu_and_the_filter_and_back_leaves_them_in_step(page, report, papers):
    path = report(papers.paper, "--within", 100)
    visit(page, path)
    case = cases_of(papers.paper)[0]

    assert column(page, "task") == ["other"] * 8
    page.select_option("[data-switch=panel]", label="sums")
    assert column(page, "task") == ["sums"] * 8
    page.locator("#flips article:visible summary").first.click()
    prompt = page.locator("#flips .from-the-end:visible").first
    box, text = prompt.bounding_box(), prompt.locator("pre").bounding_box()
    assert text["height"] > box["height"] and text["y"] + text["height"] == pytest.approx(box["y"] + box["height"])
    assert "raybench trace" in page.locator("#flips").inner_text()
    counts = {"accept_threshold=0.5": 2, "model_path=step-500, accept_threshold = 1": 1, "tpf>3": 2, case["case_id"]: 1}
    for words, count in (counts | {"0.3": 2, "accept_threshold=0": 0}).items():
        page.fill("#cases [type=search]", words)
        assert len(column(page, "task")) == count, words

    path.with_name("away.html").write_text("<p>away")
    page.goto(path.with_name("away.html").as_uri())
    page.go_back()
    page.wait_for_selector("body[data-state=ready]")

    task = page.locator("[data-switch=panel] option:checked").inner_text()
    assert page.locator("#trade_off .gtitle:visible").text_content() == task
    assert column(page, "task") == ([] if page.input_value("#cases [type=search]") else [task] * 8)


@pytest.mark.slow
def test_in_a_browser_a_crowd_of_ties_fits_a_phone_and_a_laptop(page, report, bench):
    axes = ("buffer_size", "block_size", "max_model_len", "max_tokens", "max_num_reqs", "add_block_threshold")
    grid = dict(zip(axes, ([1, 2], [8, 12], [512, 1024], [64, 128], [8, 16], [0.1, 0.5]), strict=True))
    sweep = {"backend": "simulated", "dataset_name": "infill", "dataset_limit": 2, "resources": {"engines": 1}}
    with engines_in_process():
        raybench.run(sweep | {"grid": grid | {"accept_threshold": [0.3, 0.5, 0.9, 0.95]}}, bench.store)
    path = report(bench.store)
    (traces,) = figures(path, "score-tpf")
    assert sum(int(re.search(r"(\d+) cases tie", text)[1]) for text in traces["Hover"]["hovertext"]) == 256

    page.set_viewport_size({"width": 1280, "height": 800})
    visit(page, path)
    assert page.get_by_role("button", name="tpf", exact=True).bounding_box()["x"] < 640
    page.fill("#cases [type=search]", "0.9 block_size=12")
    assert page.locator("#cases [role=status]").inner_text().endswith("of 32")
    assert "Margin of 1 point" in page.locator("#trade_off .legend").text_content()
    spot = page.locator("#trade_off .scatterlayer .trace:last-child .point").first
    spot.hover(force=True)
    assert "tokens per forward" in page.locator("#trade_off .hovertext").text_content()

    page.set_viewport_size({"width": 375, "height": 800})
    visit(page, path)
    plot, legend = (page.locator(f"#trade_off {part}").bounding_box() for part in (".nsewdrag", ".legend"))
    figure = page.locator("#trade_off .plot").bounding_box()
    assert plot["width"] > 240 and plot["y"] + plot["height"] < legend["y"]
    assert legend["y"] + legend["height"] <= figure["y"] + figure["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    with page.expect_download() as download:
        page.locator("#trade_off button").click()
    saved = ElementTree.parse(download.value.path()).getroot()
    assert int(saved.get("width")) >= 760 and "Simulated · infill" in "".join(saved.itertext())


@pytest.mark.slow
def test_in_a_browser_a_failed_reference_is_named_and_not_drawn(page, report, papers, tmp_path):
    store = with_failed_reference(papers.seeds, tmp_path / "s")

    visit(page, report(store, "--within", 100))

    assert "has no finished reference" in page.locator("main").inner_text()
    legend = page.locator("#trade_off .legend").first.text_content()
    assert "Best score" in legend and "Reference" not in legend
