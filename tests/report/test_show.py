import csv
import io
import math
import subprocess
import sys

import pyarrow as pa
import pytest
from rich.cells import cell_len

import raybench
from raybench.cli.options import Format
from raybench.cli.tables import print_rows
from raybench.store import reader, samples
from tests.analysis.stores import HOSTILE, edited
from tests.kit.workbench import COMMAND, cli


@pytest.mark.parametrize("arguments", [["show"], ["show", "--samples"], ["pareto"], ["best"], ["aup"]])
def test_tables_fit_80_columns(command, stores, arguments):
    for store in (stores.grid, stores.both):
        outcome = command(*arguments, store)
        assert outcome.status == 0 and 20 < max(map(cell_len, outcome.out.splitlines())) <= 80


def test_a_table_shows_tasks_errors_of_the_score_and_marks(command, stores):
    table = command("show", stores.grid).out

    assert "task" in table.splitlines()[0] and " ±0." in table
    assert [line[0] for line in table.splitlines()].count("*") == 3  # one for each task, and the legend
    assert command("show", stores.simulated).out.splitlines()[-1].startswith("~ simulated")


def test_what_does_not_fit_is_named_and_a_wide_terminal_gets_it(capsys, caplog, monkeypatch):
    rows = [{"case_id": f"{n:016x}"[::-1], **{f"設定_{k}": n for k in range(12)}, "tpf": 1.5} for n in range(300)]
    caplog.set_level("INFO")
    for width, has_all in ((80, False), (200, True)):
        monkeypatch.setenv("COLUMNS", str(width))
        caplog.clear()
        print_rows(rows, Format.table)
        lines = capsys.readouterr().out.splitlines()
        assert len(lines) == 201 and max(map(cell_len, lines)) <= width and lines[0].endswith("tpf")
        assert ("設定_11" in lines[0]) == has_all != ("設定_11" in caplog.text)
        assert "first 200 rows" in caplog.text


def test_show_filters_sorts_and_picks(command, stores):
    rows = command(
        *("show", stores.grid, "--where", "task=sums", "--where", "accept_threshold<0.9", "--where", "error=null"),
        *("--sort", "-accept_threshold,buffer_size", "--columns", "accept_threshold,buffer_size,exact_match,strict"),
        *("--format", "json"),
    ).rows
    assert [tuple(row.values())[:2] for row in rows] == [(0.7, 1), (0.5, 1), (0.5, 2)]
    assert list(rows[0]) == ["accept_threshold", "buffer_size", "exact_match,strict"]


def test_samples_filter_by_their_own_columns_their_cases_settings_and_a_short_id(command, stores):
    def shown(*conditions):
        return command("show", stores.grid, "--samples", "--format", "json", *(f"--where={c}" for c in conditions)).rows

    (row,) = shown("error~BROKE", "buffer_size=2")

    assert (row["doc_id"], row["score"]) == (3, None)
    assert shown("error~BROKE", "buffer_size=1") == []
    assert len(shown(f"case_id={row['case_id'][:6]}")) == 30


def test_samples_show_and_sort_by_their_cases_settings(command, stores):
    flags = ["--columns", "accept_threshold,doc_id", "--where", "doc_id=0", "--sort", "-accept_threshold"]
    rows = command("show", stores.simulated, "--samples", *flags, "--format", "json").rows
    assert rows == [{"accept_threshold": level, "doc_id": 0} for level in (1.0, 0.9, 0.1)]


def test_a_narrow_table_keeps_the_ends_of_paths_and_cuts_only_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    rows = [{"model_path": f"/{'long/' * 9}step-{n}", "nfe": 10**9, "text": "word " * 30} for n in (5, 45)]
    print_rows(rows, Format.table)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "step-5      1000000000  word word word …",
        "step-45     1000000000  word word word …",
    ]


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--columns", "scor", "Did you mean 'score'"),
        ("--where", "score", "not a condition"),
        ("--where", "score>high", "'high'"),
        ("--sort", "devices", "no order"),
    ],
)
def test_a_bad_flag_gets_a_message(command, stores, flag, value, message):
    outcome = command("show", stores.grid, flag, value)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


def test_json_has_no_nan(command, stores, tmp_path):
    store = edited(stores.right, tmp_path / "s", lambda row: row.update(score=math.nan, tpf=math.inf))
    (row,) = command("show", store, "--format", "json").rows
    assert (row["score"], row["tpf"]) == (None, None)


def test_model_output_stays_text(command, stores, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    table, as_json, as_csv = (command("show", stores.hostile, "--samples", "--format", form) for form in Format)

    assert "\x1b" not in table.out + as_json.out and r"\x1b[31m[red]" in table.out
    assert as_json.rows[0]["text"] == HOSTILE
    assert next(csv.DictReader(io.StringIO(as_csv.out)))["text"] == "'" + HOSTILE


def test_samples_are_the_same_in_any_size_of_batch(stores, monkeypatch):
    results = raybench.open_results(stores.grid)
    whole = results.samples(columns=samples.COLUMNS)
    monkeypatch.setattr(samples, "_PIECE_ROWS", 7)
    monkeypatch.setattr(samples, "_JOIN_ROWS", 100)
    monkeypatch.setattr(reader, "_IN_MEMORY_BYTES", 1)

    assert [len(set(batch["case_id"].to_pylist())) for batch in results.sample_batches()] == [1] * 12
    pieces = list(results.sample_pieces(columns=samples.COLUMNS))
    assert max(map(len, pieces)) <= 8 and pa.concat_tables(pieces).equals(whole)


def test_show_imports_nothing_heavy(stores):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "show", stores.grid]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "pyarrow" in imported and not imported & {"ray", "torch", "scipy", "plotly", "lm_eval"}


def test_a_table_prints_in_an_ascii_locale(stores):
    shown = cli("show", stores.right, env={"PYTHONIOENCODING": "ascii"})
    assert shown.returncode == 0 and "1.000 ?0.000" in shown.stdout


def test_a_closed_pipe_is_quiet_and_a_gate_still_fails(stores):
    gate = ["compare", stores.right, stores.hostile]
    for arguments, status in ((["show", stores.grid, "--samples", "--format", "json"], 0), (gate, 1)):
        with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            process.stdout.close()
            assert b"Error" not in process.stderr.read()
        assert process.returncode == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "{store}", "--where", "task~\udcff"], "not UTF-8"),
        (["plan", "sweeps/quickstart.yaml", "--set", "grid.serve_args.--x=\udcff"], "not UTF-8"),
        (["best", "x" * 300], "File name too long"),
        (["report", "{store}", "--out", "x" * 300], "File name too long"),
        (["best", "~no-such-user/store"], "no such store"),
    ],
)
def test_a_name_that_is_no_text_or_no_path_gets_a_message(command, papers, arguments, message):
    outcome = command(*(argument.format(store=papers.paper) for argument in arguments))

    assert outcome.status == 2 and message in outcome.err
