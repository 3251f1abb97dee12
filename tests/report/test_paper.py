"""The table and the figure of a paper."""

import csv
import io
import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from raybench.analysis.answers import Goal
from raybench.analysis.labels import short_names
from raybench.analysis.query import Query
from raybench.analysis.source import open_source
from raybench.report import curves, plot
from tests.analysis.stores import cases_of

NAMES = [r"\input{/x} 50% & $a_b^c$ #1 ~", "[b]*x* | <i> `y`", '(é \u03c4 模) -- "q"', "_$\\frac$"]


@pytest.fixture
def hostile(tmp_path):
    with (tmp_path / "points.csv").open("w", newline="") as file:
        rows = [[name, "a_b&c", 1 + index, 80 - index] for index, name in enumerate(NAMES)]
        csv.writer(file).writerows([["method", "task", "tpf", "score"], *rows])
    return tmp_path / "points.csv"


def test_the_table_has_each_cases_figures_and_their_average(command, papers):
    outcome = command("table", papers.paper, "--average", "--intervals", "--format", "json")

    rows = {(row["model_path"], row["accept_threshold"]): row for row in outcome.rows}
    assert list(rows) == [(model, level) for model in (papers.first, papers.second) for level in (0.3, 0.5, 0.7, 1)]
    for case in cases_of(papers.paper):
        row, task = rows[case["model_path"], case["accept_threshold"]], case["task"]
        assert row[f"{task} score"] == pytest.approx(100 * case["score"], abs=0.05)
        assert row[f"{task} score ±"] == pytest.approx(196 * case["score_stderr"], abs=0.06)
        assert row[f"{task} speedup"] == row["average speedup"] == round(12 / (case["nfe"] / case["n_docs"]), 2)
        assert row["average score"] == pytest.approx((row["sums score"] + row["other score"]) / 2, abs=0.1)
        assert row["reference"] == case["reference"]


def test_the_best_of_each_model_is_bold_and_its_reference_marked(command, papers):
    flags = ["--where", "task=sums", "--values", "tpf,speedup", "--format", "markdown"]
    lines = command("table", papers.paper, *flags).out.replace("\u00d7", "x").splitlines()

    assert lines[0] == "| model | accept_threshold | sums TPF | sums Speed-up (TPF) |"
    assert [line for line in lines[2:10] if "**" in line or "†" in line] == [
        "| step-500 | 0.3 | **2.40** | **2.40**x |",
        "| step-500 | 1.0† | 1.00 | 1.00x |",
        "| step-4500 | 0.3 | **4.80** | **2.40**x |",
        "| step-4500 | 1.0† | 2.00 | 1.00x |",
    ]


def test_with_settings_across_the_reference_is_a_cell(command, papers):
    flags = ["--rows", "model_path", "--columns", "accept_threshold", "--where", "task=sums", "--values", "tpf"]

    assert "| step-500 | 2.40 | 1.71 | 1.33 | 1.00† |" in (
        command("table", papers.paper, *flags, "--format", "markdown").out
    )
    assert command("table", papers.paper, *flags, "--format", "csv").out.split()[-1].endswith("4.80,3.43,2.67,2.00")


def test_two_cases_in_one_cell_are_refused_with_what_tells_them_apart(command, papers):
    outcome = command("table", papers.paper, "--rows", "model_path")
    assert outcome.status == 2 and "differ in accept_threshold" in outcome.err


def test_users_text_stays_text_in_a_table(command, hostile):
    latex, markdown = (command("table", hostile, "--format", form).out for form in ("latex", "markdown"))

    assert latex.isascii() and r"\textbackslash{}input\{/x\} 50\% \& \$a\_b" in latex and r"{a\_b\&c}" in latex
    assert r"\[b\]\*x\* \| &lt;i&gt; \`y\`" in markdown


@pytest.mark.parametrize(("form", "read"), [("csv", csv.DictReader), ("json", json.load)])
def test_a_table_is_the_same_in_a_file_as_printed(command, hostile, tmp_path, form, read):
    printed = command("table", hostile, "--format", form).out
    command("table", hostile, "--format", form, "--out", tmp_path / "table")

    with (tmp_path / "table").open(encoding="utf-8") as file:
        rows = list(read(file))
    assert len(rows) == len(NAMES) and rows == list(read(io.StringIO(printed)))


@pytest.mark.slow
def test_the_latex_compiles(command, papers, hostile, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("install texlive-latex-base and texlive-latex-recommended")
    flags = ["--average", "--intervals", "--values", "score,difference,speedup", "--format", "latex"]
    for name, source in (("a", papers.paper), ("b", hostile)):
        assert command("table", source, *flags, "--out", tmp_path / f"{name}.tex").status == 0
    command("plot", papers.paper, "--out", tmp_path / "c.pdf")
    page = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(page + r"\input{a}\par\input{b}\par\includegraphics{c}\end{document}")

    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True)

    assert done.returncode == 0, done.stdout.decode(errors="replace")[-2000:]
    assert (tmp_path / "paper.pdf").stat().st_size > 10_000


def drawn(location, *, series=None, facet=None, published=(), **query):
    source = open_source(str(location), None, Query())
    arranged = curves.arrange(source, Query(**query), series=series, facet=facet, goal=Goal(100), published=published)
    return plot.draw(arranged, None, True)


def test_a_plot_has_a_panel_for_each_task_and_curves_that_differ_in_grey(papers, tmp_path):
    (tmp_path / "p.csv").write_text("method,task,tpf,score\nTheirs,sums,3,70\n")

    figure = drawn(papers.paper, published=[str(tmp_path / "p.csv")])

    assert [axes.get_title() for axes in figure.axes] == ["other", "sums"] and figure.get_figwidth() == 3.3
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["step-500", "step-4500", "Reference", "Fastest safely within 100 points", "Theirs (published)"]
    first, second = (line for line in figure.axes[1].lines if len(line.get_xdata()) == 4)
    assert first.get_marker() != second.get_marker() and first.get_linestyle() != second.get_linestyle()
    own = [case for case in cases_of(papers.paper) if (case["task"], case["model_path"]) == ("sums", papers.first)]
    assert first.get_xydata().ravel() == pytest.approx([n for c in own[::-1] for n in (c["tpf"], 100 * c["score"])])
    rings = [line for line in figure.axes[1].lines if line.get_markerfacecolor() == "none"]
    assert [line.get_xdata()[0] for line in rings] == [3, 1, 2, 2.4, 4.8]


def test_facets_and_means_are_named(papers):
    titles = [axes.get_title() for axes in drawn(papers.paper, facet="model_path", average=True).axes]
    assert titles == ["step-500, the mean of other and sums", "step-4500, the mean of other and sums"]


def test_the_ending_chooses_the_format_and_labels_stay_text(command, hostile, tmp_path):
    for name, start in (("a.pdf", b"%PDF"), ("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml")):
        assert command("plot", hostile, "--where", "tpf!=3", "--out", tmp_path / name).status == 0
        assert (tmp_path / name).read_bytes().startswith(start)
    assert {NAMES[0], NAMES[1], NAMES[3]} <= set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert b"/Type3" not in (tmp_path / "a.pdf").read_bytes()
    assert "End it in .pdf" in command("plot", hostile, "--out", tmp_path / "a.html").err


def test_a_rule_is_named_by_its_function_and_a_path_by_enough_of_its_end():
    assert set(short_names("accept_rule", ["/a/rules.py:mine", "top_k"]).values()) == {"mine", "top_k"}
    assert set(short_names("accept_rule", ["/a/x.py:f", "/a/y.py:f"]).values()) == {"x.py:f", "y.py:f"}
    assert set(short_names("model_path", ["/r/a/last", "/r/b/last"]).values()) == {"a/last", "b/last"}


def test_a_plot_is_valid_whatever_its_labels_hold_and_says_once_what_its_font_lacks(command, tmp_path):
    rows = "method,task,tpf,score\n基线,g\x1b[1m,1,80\n基线,g\x1b[1m,2,79\n\x1b[31mRED\x07,g\x1b[1m,3,77\n"
    (tmp_path / "points.csv").write_text(rows)

    outcome = command("plot", tmp_path / "points.csv", "--out", tmp_path / "p.svg")

    assert {"基线", "[31mRED"} <= set(ElementTree.parse(tmp_path / "p.svg").getroot().itertext())
    assert outcome.status == 0 and outcome.err.count("warning") == 1 and "font lacks 基 线." in outcome.err
