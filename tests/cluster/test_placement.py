"""Devices, shapes and nodes on a real cluster with logical GPUs and NPUs."""

import contextlib
import json
import os
import signal

import pytest

import raybench
from raybench.cluster import connection
from tests.kit.workbench import cli, first_in_ci, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.alone]


@pytest.mark.parametrize("device", first_in_ci("gpu", "npu"))
def test_engines_use_local_indices_and_the_physical_ids_are_stored(nodes, bench, device):
    nodes.add(4, labels={"ray.io/accelerator-type": "X1"})
    sweep = bench.sweep(
        {"tensor_parallel_size": 2},
        {"dataset_limit": 3},
        backend_args={"delay_s": 1},
        grid={"block_size": [4, 8]},
        resources={"device": device},
    )

    results = raybench.run(sweep, bench.store, address=nodes.address)

    starts = bench.events("start")
    assert [start["devices"] for start in starts] == [2, 2]
    assert sorted(id for start in starts for id in start["visible"].split(",")) == ["0", "1", "2", "3"]
    samples = results.samples()
    assert set(samples["device_ids"].to_pylist()) == {start["visible"] for start in starts}
    assert set(results.cases()["device_model"].to_pylist()) == {"X1"} and samples["node"].null_count == 0


@pytest.mark.full
def test_shapes_types_shares_and_wide_data_parallelism(nodes, bench):
    nodes.add(4, labels={"ray.io/accelerator-type": "BIG"})
    nodes.add(num_gpus=1, resources={"accelerator_type:SMALL": 1})

    def run(engine, **resources):
        bench.log.unlink(missing_ok=True)
        options = {"delay_s": 0.2, "company": resources.get("engines", 0)}
        sweep = bench.sweep(engine | {"max_num_reqs": 1}, backend_args=options, resources=resources)
        return raybench.run(sweep, bench.store, fresh=True).cases().to_pylist()[0]

    with connection.joined(nodes.address):
        with pytest.raises(raybench.ConfigError, match=r"needs 8 GPUs on one node.*\[4 GPU, 4 NPU \(BIG\)\]"):
            run({"tensor_parallel_size": 8})
        with pytest.raises(raybench.ConfigError, match=r"Diffulex is written for CUDA.*backend: torch"):
            raybench.run(
                bench.sweep({"backend": "diffulex", "backend_args": {}}, resources={"device": "npu"}), bench.store
            )
        assert not bench.events("start")

        case = run({}, accelerator_type="SMALL", device_share=0.5, engines=2)
        assert (case["device_model"], [start["visible"] for start in bench.events("start")]) == ("SMALL", ["0", "0"])

        case = run({"tensor_parallel_size": 2, "data_parallel_size": 8})
        assert (case["status"], [start["devices"] for start in bench.events("start")]) == ("done", [4])

        case = run({"tensor_parallel_size": 8}, devices_per_node=8, placement_timeout_s=2)
        assert case["status"] == "failed" and "no node had room for an engine of 8 GPUs within 2 s" in case["error"]


def test_demand_reaches_the_autoscaler_and_a_node_that_joins_is_used(nodes, bench):
    from ray.autoscaler.v2.sdk import get_cluster_status

    def demand():
        return [
            c.bundle
            for d in get_cluster_status(nodes.address).resource_demands.ray_task_actor_demand
            for c in d.bundles_by_count
        ]

    nodes.add(1)
    resources = {"device": "gpu", "devices_per_node": 4}
    sweep = bench.sweep(eval={"dataset_limit": 4}, grid={"tensor_parallel_size": [1, 4]}, resources=resources)
    driver = bench.start(sweep, "--address", nodes.address)
    try:
        wait_for(lambda: {"GPU": 4.0} in demand())
        nodes.add(4)
        assert driver.wait(120) == 0
    finally:
        driver.kill()
    wait_for(lambda: not demand(), 20)


@pytest.mark.full
def test_a_node_that_fails_every_start_is_set_aside_and_doctor_names_what_is_missing(nodes, bench, caplog):
    nodes.add(2, env={"BROKEN_DRIVER": "1"})
    nodes.add(1)
    options = {"faults": [{"at": "start", "env": "BROKEN_DRIVER", "do": "no CUDA driver"}], "delay_s": 0.5}
    sweep = bench.sweep({"max_num_reqs": 1}, backend_args=options, resources={"engines": 3})

    results = raybench.run(sweep, bench.store, address=nodes.address)

    assert results.cases()["status"].to_pylist() == ["done"]
    assert "is set aside, since no engine starts on it: ValueError: no CUDA driver" in caplog.text
    healthy = cli("doctor", sweep, "--address", nodes.address, "--format", "json")
    rows = json.loads(healthy.stdout)
    assert (healthy.returncode, sorted(row["devices"] for row in rows)) == (
        0,
        ["1 GPU, 1 NPU", "2 GPU, 2 NPU", "nothing"],
    )
    assert {row["ray"] for row in rows} == {results.runs()[0]["versions"]["ray"]}
    ill = cli("doctor", sweep, "--address", nodes.address, "--set", "model_path=/models/absent")
    assert (ill.returncode, ill.stdout.count("PROBLEM: the folder /models/absent does not exist")) == (1, 2)


@pytest.mark.parametrize("fate", first_in_ci("removed", "drained", "frozen"))
def test_the_work_of_a_node_that_goes_runs_elsewhere(nodes, bench, fate):
    import psutil
    import ray

    first = nodes.add(1)
    # With no retries at all, only a loss that is put down to the node leaves the case whole.
    resources = {"max_retries": 1 if fate == "frozen" else 0, "hang_timeout_s": 5 if fate == "frozen" else 600}
    sweep = bench.sweep({"max_num_reqs": 2}, backend_args={"delay_s": 0.3}, resources=resources)
    driver = bench.start(sweep, "--address", nodes.address)
    frozen = []
    try:
        wait_for(bench.stored_samples)
        if fate == "drained":
            ray._raylet.GcsClient(address=nodes.address).drain_node(first.node_id, 2, "spot", 2**62)
        elif fate == "frozen":
            raylet = psutil.Process(first.all_processes["raylet"][0].process.pid)
            frozen = [raylet, *raylet.children(recursive=True)]
            for process in frozen:
                os.kill(process.pid, signal.SIGSTOP)
        else:
            nodes.remove(first)
        nodes.add(1)
        assert driver.wait(180) == 0, (bench.folder / "output.txt").read_text()
    finally:
        driver.kill()
        for process in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert bench.stored_samples() == 30
    assert len(set(raybench.open_results(bench.store).samples()["node"].to_pylist())) == 2
