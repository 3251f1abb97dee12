import csv
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybench.analysis import effects, front, point_table
from tests.kit.workbench import ROOT

CLEAN = "method,tpf,score\na,1.5,77.3\nb,2.25,76.5\nc,2,70\nd,4,60.5\n"
FRONT = [
    {"method": "a", "tpf": 1.5, "score": 77.3},
    {"method": "b", "tpf": 2.25, "score": 76.5},
    {"method": "d", "tpf": 4, "score": 60.5},
]


@pytest.fixture
def table(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "points.csv").write_bytes(text.encode(encoding))
        return tmp_path / "points.csv"

    return write


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_the_front_is_every_point_that_no_other_beats(points):
    standing = [i for i, a in enumerate(points) if not any(b != a and b[0] >= a[0] and b[1] >= a[1] for b in points)]
    assert front.front(points) == sorted(standing, key=lambda index: points[index][0])


def test_a_score_on_the_edge_is_within_and_a_tie_goes_to_the_better_score():
    assert front.fastest_within([(1, 0.8), (2, 0.7), (3, 0.69999)], 0.8, 0.1) == 1
    assert front.fastest_within([(2, 0.7), (2, 0.75)], 0.8, 0.1) == 1
    assert front.fastest_within([(2, 0.5)], 0.8, 0.1) is None


def test_the_d2f_table_gives_its_published_front_and_answers(command, outside_data):
    path = outside_data / "published/d2f_thresholds.csv"

    def settings(*arguments):
        return [(row["tau_act"], row["tau_add"]) for row in command(*arguments, path, "--format", "json").rows]

    assert settings("pareto", "--x", "tokens_per_second", "--y", "score") == [
        *((0.95, 0.1), (0.95, 0.5), (0.95, 0.7), (0.9, 0.1), (0.9, 0.5), (0.9, 0.7), (0.85, 0.1), (0.85, 0.7))
    ]
    assert settings("best", "--within", 1) == [(0.95, 0.7)]
    assert settings("best", "--within", 2.1) == [(0.9, 0.7)]
    assert "no column 'tpf'" in command("aup", path).err


def test_aup_reproduces_50_published_values_and_their_y_max(command, outside_data):
    rows = command("aup", outside_data / "published/d3llm_points.csv", "--by", "method", "--format", "json").rows

    ours = {(row["family"], row["task"], row["method"]): row for row in rows}
    with (outside_data / "published/d3llm_aup.csv").open() as file:
        published = [row for row in csv.DictReader(file) if row["reproduced"] == "true"]
    assert (len(published), len(ours)) == (50, 51)
    for theirs in published:
        row = ours[theirs["family"], theirs["task"], theirs["method"]]
        digits = 1e-4 if len(theirs["aup_published"].partition(".")[2]) == 4 else 0.01
        assert row["aup"] == pytest.approx(float(theirs["aup_published"]), abs=digits)
        assert row["y_max"] == float(theirs["y_max"])


@pytest.mark.parametrize(("rest", "expected"), [("4,78\n3,74", 306.502530), ("3,70", 158.046179)])
def test_aup_drops_a_point_that_is_too_low_even_the_fastest(command, table, rest, expected):
    (row,) = command("aup", table(f"tpf,accuracy\n{rest}\n1,80\n2,79\n"), "--y-max", 80, "--format", "json").rows
    assert (row["aup"], row["y_max"], row["n_dropped"]) == (pytest.approx(expected, abs=1e-6), 80, 1)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "Score\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", ", "),
        CLEAN + "Total,9.75,284.3\n",
        "Table 3, score, by method,\n,,\n" + CLEAN.replace("\nb", "\n\n,,\nb") + "Source: our paper\n",
        CLEAN.replace("method,tpf,score", " Method , TPF ,Score (%)"),
        "method,tpf,score\nd,4,60.5%\nc,2,70 %\nb,2.25,76.5%\na,1.5,77.3%\n",
        ',method,tpf,score,\n0,a,"1,5","77,3",\n1,b,"2,250","76,5",\n2,d,4,"60,5",\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_reads_the_same_however_it_was_saved(command, table, text, encoding):
    assert command("pareto", table(text, encoding), "--format", "json").rows == FRONT


def test_a_metrics_comma_does_not_split_a_header_with_semicolons(command, table):
    outcome = command(
        "pareto", table("tpf;exact_match,strict\n1,5;70\n"), "--y", "exact_match,strict", "--format", "json"
    )
    assert outcome.rows == [{"tpf": 1.5, "exact_match,strict": 70}]


def test_a_sweep_file_is_not_taken_for_a_table(command):
    outcome = command("best", ROOT / "sweeps/quickstart.yaml")
    assert outcome.status == 2 and "is a sweep file. Give the store" in outcome.err


def test_a_parquet_table_reads_like_its_csv(command, tmp_path):
    layout = pa.schema({"method": pa.string(), "tpf": pa.float64(), "score": pa.float32()})
    pq.write_table(pa.Table.from_pylist(FRONT[::-1], layout), tmp_path / "points.parquet")
    assert command("pareto", tmp_path / "points.parquet", "--format", "json").rows == FRONT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("tpf,score\n", "no rows"),
        ("tpf,result\n1,2\n", "no column 'score'"),
        (CLEAN.replace("76.5", "high"), "points.csv:3: score is 'high'"),
        (CLEAN.replace("76.5", "inf"), "points.csv:3: score is 'inf'"),
        (CLEAN.replace("76.5", "76,5"), "points.csv:3: this row has 4 cells"),
        (CLEAN.replace("b,", '"b,'), "never closed"),
        ("tpf;score\n1,234;70\n", "may mean 1234 or 1.234"),
        ("tpf,score\n1,70%\n2,0.7\n", "one scale"),
        ("tpf,score,Score\n1,2,3\n", "two columns"),
        ("PK\x03\x04", "Save the table as CSV"),
        ("PAR1 cut short", "not a readable Parquet"),
    ],
)
def test_an_unclear_table_gets_a_message_that_names_the_cause(command, table, text, message):
    outcome = command("best", table(text))
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_table_over_the_limit_is_refused(command, table, monkeypatch):
    monkeypatch.setattr(point_table, "MAX_CELLS", 10)
    assert "over the limit" in command("pareto", table(CLEAN)).err


def test_a_row_without_a_score_is_left_out_with_a_notice(command, table):
    outcome = command("pareto", table(CLEAN + "e,9,\nf,9,N/A\n"), "--format", "json")
    assert outcome.rows == FRONT
    assert "no score" in outcome.err and "points.csv:6" in outcome.err


def test_ties_give_the_same_rows_in_any_order(command, table):
    lines = ["a,2,70", "b,2,70", "c,1,70", "d,2,69"]
    for name, expected in (("pareto", ["a", "b"]), ("best", ["a"])):
        for order in (lines, lines[::-1]):
            rows = command(name, table("\n".join(["method,tpf,score", *order])), "--format", "json").rows
            assert [row["method"] for row in rows] == expected


def test_less_is_better_for_times_and_where_asked(command, table):
    path = table("latency_s,score,cost\n1,70,3\n2,70,2\n3,60,1\n")
    assert command("best", path, "--x", "latency_s", "--format", "json").rows[0]["latency_s"] == 1
    assert command("best", path, "--x", "cost", "--minimize", "cost", "--format", "json").rows[0]["cost"] == 2


def test_tasks_are_ranked_apart_or_averaged(command, table):
    path = table("method,task,tpf,score\na,x,1,80\na,y,3,40\nb,x,4,70\nb,y,2,30\nc,x,9,99\n")

    apart = command("pareto", path, "--format", "json")
    averaged = command("pareto", path, "--average", "--format", "json")

    assert [row["method"] + row["task"] for row in apart.rows] == ["cx", "ay"]
    assert "ranked apart" in apart.err
    assert [(row["method"], row["tpf"], row["score"]) for row in averaged.rows] == [("a", 2, 60), ("b", 3, 50)]
    assert "left out of the mean" in averaged.err


def test_linked_axes_are_one_and_a_gap_in_the_grid_is_empty():
    rows = [{"a": a, "b": 2 * a, "c": c, "d": 0} for a, c in [(1, "x"), (1, "y"), (2, "x"), (2, "x")]]

    linked, other = effects.axes(rows, "abcd")

    assert (linked.name, linked.labels, other.name) == ("a, b", ["1, 2", "2, 4"], "c")
    (first, second), (third, gap) = effects.cell_means(linked, other, [1, 2, 3, 5])
    assert (first, second, third) == (1, 4, 2) and math.isnan(gap)
    assert not effects.is_full_grid([linked, other])
