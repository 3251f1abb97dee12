"""Resuming as a property: wherever a run stops, and in whatever order answers come, the end is the same."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import raybench
from raybench.config.schema import Resources
from raybench.engines import Seat
from raybench.planner.planner import Planner
from raybench.runner.session import RunOptions, Session
from tests.kit.in_process import ThreadPool

SWEEP = {
    "backend": "simulated",
    "dataset_name": "infill",
    "grid": {"accept_threshold": [0.2, 0.9], "page_size": [8, 16]},
}
COLUMNS = ["case_id", "status", "n_docs", "score", "score_stderr", "nfe", "tpf_mean"]


def work_on(store, limit, most, luck=None):
    """Generate up to `most` of the missing samples, in this process. Returns what was generated."""
    with Session(
        raybench.load_sweep(SWEEP, {"dataset_limit": limit}), store, RunOptions(pool=ThreadPool(Resources()))
    ) as session:
        cases = session.plan(Planner.add_grid)
        session.enter(cases)
        units = [(job, prompt) for job, prompts in session.jobs.claim((c, None) for c in cases) for prompt in prompts]
        session.wait()
        if luck:
            luck.shuffle(units)
        engine = cases[0].backend.start(cases[0].settings, Seat())
        for job, prompt in units[:most]:
            engine.submit(job.request(0, prompt))
            session.jobs.answered(job, prompt, *engine.step(), None)
    return [(job.key, prompt.key) for job, prompt in units[:most]]


@pytest.mark.usefixtures("in_process")
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 7)), min_size=1, max_size=3), st.randoms())
def test_interrupted_runs_end_like_an_unbroken_one_and_generate_nothing_twice(tmp_path_factory, stops, luck):
    unbroken, broken = tmp_path_factory.mktemp("unbroken"), tmp_path_factory.mktemp("broken")
    needed = work_on(unbroken, 6, None)

    generated = [unit for limit, most in [*stops, (6, None)] for unit in work_on(broken, limit, most, luck)]

    assert sorted(generated) == sorted(needed) and len(needed) == 12
    ours, theirs = raybench.open_results(broken), raybench.open_results(unbroken)
    assert ours.cases().select(COLUMNS) == theirs.cases().select(COLUMNS)
    assert ours.samples().drop_columns(["run_id", "created_at"]) == theirs.samples().drop_columns(
        ["run_id", "created_at"]
    )
