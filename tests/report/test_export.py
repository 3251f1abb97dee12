import csv
import io
import json

import pyarrow.csv
import pytest

import raybench
from raybench.report.rows import write_csv
from tests.kit.scripted import hashed_answer


def test_csv_has_every_case_and_sample(command, stores, tmp_path):
    assert command("export", stores.grid, "--format", "csv", "--out", tmp_path).status == 0

    results, options = raybench.open_results(stores.grid), pyarrow.csv.ParseOptions(newlines_in_values=True)
    cases, samples = (pyarrow.csv.read_csv(tmp_path / f"{n}.csv", parse_options=options) for n in ("cases", "samples"))
    assert cases["score"].to_pylist() == results.cases()["score"].to_pylist()
    assert samples["score"].to_pylist() == results.samples()["score"].to_pylist()
    fronts = (command("pareto", source, "--format", "json").rows for source in (stores.grid, tmp_path / "cases.csv"))
    assert len({tuple(row["case_id"] for row in rows) for rows in fronts}) == 1


def test_no_cell_becomes_a_formula_and_numbers_stay_numbers():
    out = io.StringIO()
    write_csv([{"=name": value} for value in ["=1+1", " +A1", "-2+3", "@x", "\t=1", "-5", -0.5, "a=b"]], out)
    cells = [cell for (cell,) in csv.reader(io.StringIO(out.getvalue()))]
    assert cells == ["'=name", "'=1+1", "' +A1", "'-2+3", "'@x", "'\t=1", "-5", "-0.5", "a=b"]


def test_lm_eval_export_leaves_out_unfinished_cases_and_can_be_repeated(command, stores, tmp_path):
    for _ in range(2):
        outcome = command("export", stores.grid, "--format", "lm-eval", "--out", tmp_path)
    assert "not done" in outcome.err
    assert len(list(tmp_path.glob("*/*/results_*.json"))) == len(list(tmp_path.glob("*/*/samples_*.jsonl"))) == 11


@pytest.mark.slow
def test_the_lm_eval_export_has_what_lm_eval_itself_writes(command, stores, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.api.model import LM
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    class Scripted(LM):
        loglikelihood = loglikelihood_rolling = None

        def generate_until(self, requests):
            return [hashed_answer(request.args[0]).partition("Question:")[0] for request in requests]

    tracker = EvaluationTracker(output_path=str(tmp_path / "theirs"))
    manager = TaskManager(include_path=str(stores.bench.tasks), include_defaults=False)
    results = simple_evaluate(Scripted(), tasks=["sums"], task_manager=manager)
    tracker.general_config_tracker.log_experiment_args("scripted", "pretrained=model", None, None, False)
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    tracker.save_results_samples("sums", samples["sums"])
    command("export", stores.grid, "--format", "lm-eval", "--out", tmp_path)
    (case,) = command("show", stores.grid, "--where=reference=true", "--where=task=sums", "--format=json").rows

    def read(folder):
        (summary,), (lines,) = folder.glob("*/results_*.json"), folder.glob("*/samples_sums_*.jsonl")
        rows = [json.loads(line) for line in lines.read_text().splitlines()]
        for row in rows:
            row["arguments"]["gen_args_0"]["arg_1"] = row["arguments"]["gen_args_0"]["arg_1"]["until"]
        return json.loads(summary.read_text()), rows

    (ours, our_rows), (theirs, their_rows) = read(tmp_path / case["case_id"]), read(tmp_path / "theirs")
    assert our_rows == their_rows
    for key in ("results", "n-samples", "higher_is_better", "task_hashes", "group_subtasks"):
        assert ours[key] == theirs[key]


def test_a_bad_format_or_folder_gets_a_message(command, stores, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "'lm-eval'" in command("export", stores.right, "--format", "lmeval", "--out", tmp_path).err
    assert "cannot be written" in command("export", stores.right, "--out", tmp_path / "file").err
    assert (tmp_path / "file").read_text() == "mine"
