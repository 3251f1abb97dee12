import json
import re

import pytest

import raybench
from tests.analysis.stores import edited, with_failed_reference
from tests.report.pages import body, drawn, figures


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
    assert (traces["Reference"]["x"], traces["Safe to ship"]["x"]) == ([1, 2], [2.4, 4.8])
    first, second = (traces[name]["marker"] for name in ("step-500", "step-4500"))
    assert first["color"] != second["color"] and first["symbol"] != second["symbol"]
    assert set(re.findall(r"([\d.]+)x by TPF", body(path))) == {"2.40"}
    assert "the mean of other and sums" in body(path)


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


def test_no_two_figures_are_saved_under_one_name(report, stores):
    names = re.findall(r'data-name="(.*?)"', body(report(stores.grid)))

    assert len(names) == len(set(names)) and {"score-tpf-sums", "score-tpf-other"} < set(names)


def test_tied_cases_each_keep_their_own_settings_in_the_hover(report, stores, tmp_path):
    def tie(row):
        if (row["accept_threshold"], row["buffer_size"]) in ((0.5, 1), (0.9, 2)):
            row.update(score=0.5, tpf=77.0)

    traces, _, _ = figures(report(edited(stores.grid, tmp_path / "s", tie)), "score-tpf")

    (told,) = (text for text in traces["Hover"]["hovertext"] if "at 77.00" in text)
    lines = re.sub(r"<br> +", " ", told).split("<br>")
    assert lines[1] == "2 cases tie:"
    own = {line.partition(" ")[2] for line in lines[2:]}
    assert own == {"accept_threshold=0.5, buffer_size=1", "accept_threshold=0.9, buffer_size=2"}


def test_a_flip_says_that_what_follows_its_document_is_the_target(report, stores):
    summaries = re.findall(r"<summary><b>(?:Lost|Gained).*?</summary>", body(report(stores.grid)))

    assert summaries and all("target: " in summary for summary in summaries)
