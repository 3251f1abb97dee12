"""raybench inside a Ray Tune trial."""

from pathlib import Path

import pytest

import raybench

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("cpus", "outcome"),
    [(5, "Call it from the driver: raybench.search"), pytest.param(1, "done", marks=pytest.mark.full)],
)
def test_it_runs_if_trials_leave_room_for_engines_and_else_refuses_at_once(warm_ray, tmp_path, cpus, outcome):
    from ray import tune

    def trial(config):
        sweep = {"backend": "simulated", "dataset_name": "infill", "dataset_limit": 2}
        outcomes = []
        for command in (raybench.run, raybench.search):
            try:
                grid = {"grid": {"accept_threshold": [0.5, 0.9]}, "reference": {"accept_threshold": 0.9}}
                results = command(sweep | grid, Path(config["folder"], command.__name__))
                outcomes.append(results.cases()["status"][1].as_py())
            except raybench.ConfigError as error:
                outcomes.append(str(error))
        return {"outcomes": outcomes}

    (result,) = tune.Tuner(
        tune.with_resources(trial, {"cpu": cpus}),
        param_space={"folder": str(tmp_path)},
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()

    assert [outcome in each for each in result.metrics["outcomes"]] == [True, True]
