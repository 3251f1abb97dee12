"""The report as a reader meets it, in Chromium."""

import re
import shutil
from xml.etree import ElementTree

import pytest

import raybench
from tests.analysis.stores import HOSTILE, cases_of, edited, with_failed_reference
from tests.kit.in_process import engines_in_process
from tests.report.pages import figures, visit

pytestmark = pytest.mark.slow


def test_figures_draw_and_save_and_the_table_sorts(page, report, stores):
    visit(page, report(stores.grid))
    page.select_option("[data-switch=panel]", label="sums")
    page.wait_for_selector("body[data-state=ready]")

    # The trade-off, the effects, two heat maps, and the traces of six flipped samples.
    assert page.locator("figure:visible").count() == page.locator("figure:visible .js-plotly-plot").count() == 10
    with page.expect_download() as download:
        page.locator("figure:visible button").first.click()
    assert download.value.suggested_filename == "score-tpf-sums.svg"
    assert "Tokens per forward" in "".join(ElementTree.parse(download.value.path()).getroot().itertext())
    for first in ("0.9", "0.5"):
        page.get_by_role("button", name="accept_threshold").click()
        assert page.locator("#cases td").nth(6).inner_text() == first
    page.fill("#cases [type=search]", "partial")
    assert page.locator("#cases tbody tr").count() == 1


def test_model_output_and_labels_stay_text(page, report, stores, tmp_path):
    label = "<a href='https://x.invalid'>link</a>"
    (tmp_path / "p.csv").write_text(f"method,tpf,score\n{label},2,50\n")

    visit(page, report(stores.both, "--points", tmp_path / "p.csv"))

    assert page.evaluate("window.hacked") is None
    assert page.locator("main img, main a, main i").count() == 0
    assert HOSTILE in page.locator("#flips").text_content()
    assert label in page.locator("#trade_off .legend").last.text_content()


def column(page, name):
    index = page.locator("#cases th").all_inner_texts().index(name)
    return page.locator(f"#cases td:nth-child({index + 1})").all_inner_texts()


def test_the_table_follows_the_menu_and_both_outlast_a_reload_and_back(page, report, papers):
    path = report(papers.paper, "--within", 100)
    visit(page, path)
    case = next(case for case in cases_of(papers.paper) if case["task"] == "sums")

    assert column(page, "task") == ["other"] * 8
    page.select_option("[data-switch=panel]", label="sums")
    assert column(page, "task") == ["sums"] * 8
    page.locator("#flips article:visible summary").first.click()
    prompt = page.locator("#flips .from-the-end:visible").first
    box, text = prompt.bounding_box(), prompt.locator("pre").bounding_box()
    assert text["height"] > box["height"] and text["y"] + text["height"] == pytest.approx(box["y"] + box["height"])
    assert "raybench trace" in page.locator("#flips").inner_text()
    counts = {"accept_threshold=0.5": 2, "model_path=step-500, accept_threshold = 1": 1, "tpf>3": 2, case["case_id"]: 1}
    for words, count in (counts | {"accept_threshold=0": 0, "0.3": 2}).items():
        page.fill("#cases [type=search]", words)
        assert len(column(page, "task")) == count, words
    for _ in range(2):
        page.get_by_role("button", name="model_path").click()
    page.get_by_role("link", name="Cases").click()
    listed = column(page, "case")

    def leave_and_return():
        path.with_name("away.html").write_text("<p>away")
        page.goto(path.with_name("away.html").as_uri())
        page.go_back()

    for interrupt in (page.reload, leave_and_return):
        interrupt()
        page.wait_for_selector("body[data-state=ready]")
        assert page.locator("[data-switch=panel] option:checked").inner_text() == "sums"
        assert page.locator("#trade_off .gtitle:visible").text_content() == "sums"
        assert page.input_value("#cases [type=search]") == "0.3" and column(page, "case") == listed
        assert page.locator("#cases [aria-sort=ascending]").inner_text() == "model_path"


def test_the_filter_goes_by_what_is_shown_and_says_why_it_shows_nothing(page, report, papers, tmp_path):
    def blur(row):
        row["tpf"] = {0.3: 1.684, 0.5: 1.676}.get(row["accept_threshold"], 1.0)

    visit(page, report(edited(papers.paper, tmp_path / "s", blur)))

    def filtered(words):
        page.fill("#cases [type=search]", words)
        return len(column(page, "score (%)")), page.locator("#cases [role=status]").inner_text()

    counts = {"tpf<=1.68": 8, "tpf>=1.68": 4, "tpf>1.68": 0, "tpf=1.68,model_path=step-500": 2, "score <= 100%": 8}
    assert {words: filtered(words)[0] for words in counts} == counts
    reasons = {
        "task=sums": 'No case of other matches. Tick "All tasks" for the 8 elsewhere.',
        "tfp>2": 'There is no column "tfp". Choose from: case, score, stderr, tpf,',
        "tpf>fast": "tpf needs a number",
        "tpf=fast": "tpf needs a number",
        "tpf=>2": "is not understood",
        ">2": "is not understood",
        "status>2": "status holds no numbers",
        "nowhere": "No case matches",
    }
    for words, reason in reasons.items():
        count, said = filtered(words)
        assert count == 0 and reason in said, words
    page.check("#cases [type=checkbox]")
    assert filtered("task=sums") == (8, "1 to 8 of 8")


def test_on_a_phone_a_swipe_on_a_plot_scrolls_the_page(phone, report, stores):
    visit(phone, report(stores.simulated))
    plot = phone.locator("#trade_off .nsewdrag")
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    box, top = plot.bounding_box(), phone.evaluate("scrollY")
    ticks = phone.locator("#trade_off .ytick").all_text_contents()

    touch = phone.context.new_cdp_session(phone)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 6]):
        finger = {"x": box["x"] + 50 + 4 * step, "y": box["y"] + 220 - 30 * step}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    scrolled = "top => new Promise(done => requestAnimationFrame(() => done(scrollY - top)))"
    assert phone.evaluate(scrolled, top) > 50
    assert phone.locator("#trade_off .ytick").all_text_contents() == ticks


def test_a_crowd_of_ties_fits_a_phone_and_a_laptop(page, report, bench):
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


def test_a_failed_reference_is_named_and_not_drawn(page, report, papers, tmp_path):
    store = with_failed_reference(papers.seeds, tmp_path / "s")

    visit(page, report(store, "--within", 100))

    assert "has no finished reference" in page.locator("main").inner_text()
    legend = page.locator("#trade_off .legend").first.text_content()
    assert "Best score" in legend and "Reference" not in legend


def test_with_two_models_tasks_and_timings_one_line_is_bold_and_no_answer_is_cut_off(phone, report, papers, tmp_path):
    store = shutil.copytree(papers.paper, tmp_path / "store")
    with engines_in_process():
        raybench.time(store, 40, concurrency=[1, 2], documents=2)

    visit(phone, report(store, "--within", 40))

    answers = phone.locator("#answer .answer:visible")
    assert answers.count() == 4 and "at concurrency 2" in answers.last.inner_text()
    is_bold = "lines => lines.map(line => getComputedStyle(line).fontWeight > 400)"
    assert sum(answers.first.locator("p").evaluate_all(is_bold)) == 1
    summary = phone.locator("#answer .summary > div")
    assert summary.count() == 12 and all("Safe to ship" in text for text in summary.all_inner_texts())
    assert phone.locator("#answer p").evaluate_all("lines => lines.every(p => p.scrollWidth <= p.clientWidth)")
    assert phone.evaluate("document.documentElement.scrollWidth") <= 375
    assert phone.locator("#trade_off .js-plotly-plot:visible").count() == 3


def test_a_search_with_targets_shows_its_answer_its_history_and_its_verdicts(page, report, bench):
    targets = {"baseline": 50, "threshold": 10}
    sweep = bench.sweep(eval=targets, grid={"accept_threshold": [0.3, 0.7, 1]}, reference={"accept_threshold": 1})
    with engines_in_process():
        raybench.search(sweep, bench.store, within=60)

    visit(page, report(bench.store))

    assert "Fastest safely within 60 points" in page.locator("#answer").inner_text()
    assert "Safe to ship" in page.locator("#search_section").inner_text()
    assert page.locator("#search_section .js-plotly-plot").count() == 1
    assert "points of 50" in page.locator("#targets").inner_text()
