"""What `plan` makes of the runs that a store holds."""

import json
import shlex
import shutil

import pytest

import raybench
from tests.analysis.stores import invoke
from tests.kit.workbench import ROOT

pytestmark = pytest.mark.usefixtures("in_process")


def record_times(store, **times):
    """Puts known times in place of those that the store's runs measured."""
    for path in store.glob("runs/*.json"):
        record = json.loads(path.read_text())
        record["engine_costs"] = [cost | times for cost in record["engine_costs"]]
        path.write_text(json.dumps(record))


def nfe_of(plan):
    return [row["estimated_nfe"] for row in plan]


def test_the_printed_pilot_runs_as_pasted_and_gives_forwards_and_hours_without_scaling_the_start(bench, capsys):
    bench.task("long", [{"question": f"Is <{n}> odd?", "answer": "1"} for n in range(320)])
    sweep = bench.sweep(name="my sweep", grid={"accept_threshold": [0.1, 0.9]}, resources={"engines": 1})
    flags = ["--out", bench.store, "--set", "dataset_name=long", "--set", "label=it's $HOME; *"]

    before = invoke(capsys, "plan", sweep, *flags, "--format", "json")
    words = shlex.split(before.err.splitlines()[-1])
    pilot = invoke(capsys, *words[words.index("run") :])
    record_times(bench.store, start_s=900, work_s=300)
    after = invoke(capsys, "plan", sweep, *flags, "--format", "json")

    assert nfe_of(json.loads(before.out)) == [None, None]
    assert (pilot.status, bench.stored_samples(), "label=it's $HOME; *" in words) == (0, 64, True)
    assert nfe_of(json.loads(after.out)) == [3 * 320, 11 * 320]
    assert "about 1 device hours (" in after.err and "4,030 forwards (" in after.err and " run " not in after.err


def test_a_pilot_of_some_cases_lends_to_the_nearest_and_other_sweeps_and_models_stay_out_of_it(bench):
    sweep = bench.sweep(grid={"accept_threshold": [0.1, 0.2, 0.8, 0.9]}, resources={"engines": 1})
    raybench.run(raybench.load_sweep(sweep, {"model_path": bench.model("other", nfe=99)}), bench.store)
    assert (raybench.plan(sweep, bench.store).device_hours, nfe_of(raybench.plan(sweep, bench.store))) == (
        None,
        [None] * 4,
    )

    raybench.run(raybench.load_sweep(sweep, {"grid.accept_threshold": [0.1, 0.9]}), bench.store, budget={"samples": 20})
    record_times(bench.store, start_s=0, work_s=140)
    plan = raybench.plan(sweep, bench.store)

    assert (nfe_of(plan), plan.forwards, plan.without_pilot) == ([90, 90, 330, 330], 700, 0)
    assert plan.device_hours_range[0] < plan.device_hours == pytest.approx(700 / 3600)
    truth = sum(raybench.run(sweep, bench.store).cases()["nfe"].to_pylist()) - 140
    assert plan.forwards_range[0] < truth < plan.forwards_range[1]
    finished = raybench.plan(sweep, bench.store)
    assert (nfe_of(finished), finished.device_hours, finished.forwards) == ([90, 120, 300, 330], 0, 0)


def test_more_cases_that_share_a_document_cost_less_than_in_proportion_also_where_no_forwards_are_counted(bench):
    bench.model(nfe=None)
    thresholds = [n / 20 for n in range(16)]
    sweep = bench.sweep(
        backend_args={"shared_documents": 1}, grid={"accept_threshold": thresholds}, resources={"engines": 1}
    )
    raybench.run(raybench.load_sweep(sweep, {"grid.accept_threshold": thresholds[:4]}), bench.store)
    record_times(bench.store, start_s=0, work_s=3600)

    plan = raybench.plan(sweep, bench.store)

    # Four cases ran a quarter of their rows, which gives the exponent 0.29, and three times as many are left.
    assert (plan.device_hours, plan.forwards) == (pytest.approx(3**0.29), None)
    assert nfe_of(plan) == [None] * 16


def test_a_timed_case_starts_over_and_a_model_without_a_pilot_is_left_out(bench, capsys):
    sweep = bench.sweep(
        eval={"timing": True, "timing_rounds": 1}, grid={"model_path": ["model", bench.model("b", nfe=2)]}
    )
    raybench.run(raybench.load_sweep(sweep, {"model_path": str(bench.folder / "b"), "dataset_limit": 3}), bench.store)

    outcome = invoke(capsys, "plan", sweep, "--out", bench.store, "--format", "json")

    assert nfe_of(json.loads(outcome.out)) == [None, 60]
    assert "60 forwards (" in outcome.err and "That leaves out 1 case with no pilot" in outcome.err
    assert "dataset_limit" not in outcome.err  # there are fewer documents than a pilot has


def test_the_pilots_command_shows_no_secret(bench, capsys):
    flags = ["--set", "backend=simulated", "--set", "envs.HF_TOKEN=hush-old", "--set", "envs={HF_TOKEN: hush-hush}"]
    (bench.folder / "plain.yaml").write_text("dataset_name: infill")

    outcome = invoke(capsys, "plan", bench.folder / "plain.yaml", "--out", bench.store, *flags)

    assert "--set 'envs={HF_TOKEN: ***}'" in outcome.err and "hush" not in outcome.err


def test_a_store_of_the_first_release_is_a_pilot(tmp_path):
    folder = shutil.copytree(ROOT / "tests/store/released/format-1", tmp_path / "copy")
    sweep = raybench.load_sweep(folder / "sweep.yaml", {"grid.accept_threshold": [0.2, 0.9, 0.95]})

    plan = raybench.plan(sweep, folder / "store")

    assert None not in nfe_of(plan) and plan.without_pilot == 0
    assert 0 < plan.device_hours_range[0] < plan.device_hours < plan.device_hours_range[1] < 5 / 3600
