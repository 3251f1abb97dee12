"""Searches on the `sums` model, whose cases share blocks, and the recorded tables that stand for them."""

import numpy as np
import pytest

import raybench
from benchmarks.search.recorded import SWEEP, recorded
from raybench.report.page import render

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]


@pytest.mark.parametrize("block_size", [8, 32])
def test_a_recorded_table_has_the_scores_and_the_rows_of_a_real_run(tmp_path, block_size):
    table, grid = recorded(block_size), {"accept_threshold": [0.8, 0.99], "buffer_size": [1, 4]}
    sweep = raybench.load_sweep(
        SWEEP, {"block_size": block_size, "dataset_limit": 6, **{f"grid.{k}": v for k, v in grid.items()}}
    )

    results = raybench.run(sweep, tmp_path)

    cases = [({name: case[name] for name in results.swept}, case["case_id"]) for case in results.cases().to_pylist()]
    runs = {table.runs.index(params): case_id for params, case_id in cases if params in table.runs}
    assert len(table.runs) >= 100 and len(runs) == raybench.plan(sweep, tmp_path).runs
    for run, case_id in runs.items():
        samples = results.samples(case_ids=[case_id]).sort_by("doc_id")
        for stored, column in (("score", table.correct), ("output_tokens", table.output_tokens), ("nfe", table.nfe)):
            assert samples[stored].to_pylist() == column[run, :6].tolist()
    assert results.runs()[0]["rows_run"] == table.cost(np.array(list(runs)), np.arange(6))


@pytest.mark.full
def test_a_search_counts_its_cost_in_the_rows_that_were_run(tmp_path):
    grid = {"grid.accept_threshold": [0.3, 0.5, 0.9, 0.99], "grid.buffer_size": [1], "block_size": 8}
    sweep = raybench.load_sweep(SWEEP, grid | {"dataset_limit": 150})

    found = raybench.search(sweep, tmp_path / "search", within=10, safe=True, confirm=0)

    rows = found.runs()[0]["rows_run"]
    whole = raybench.run(sweep, tmp_path / "grid")
    assert found.answer()[0]["case_id"] == whole.best(10, safe=True)[0]["case_id"]
    assert found.answer()[0]["chance_within"] >= 0.9
    assert f"ran {rows:,} rows, about" in found.summary() and "forwards" not in found.summary()
    assert rows < whole.runs()[0]["rows_run"] == pytest.approx(found.record()["search"]["grid_rows"], rel=0.1)
    assert "Rows saved" in render(found, within=10, published=())
    assert raybench.search(sweep, tmp_path / "search", within=10, safe=True, confirm=0).summary() == found.summary()
