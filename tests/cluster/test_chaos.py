"""Everything goes wrong at seeded moments, and the store ends as if nothing had. RAYBENCH_CHAOS_RUNS sets how often."""

import contextlib
import os
import random
import signal
import time

import psutil
import pytest

import raybench
from tests.kit.workbench import Workbench, cli, first_in_ci, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.alone]

GRID = {"tensor_parallel_size": [1, 2, 4], "accept_threshold": [0.3, 0.5, 0.7, 0.9]}
SAMPLES = 12 * 30
CASE_COLUMNS = ["case_id", "status", "n_docs", "n_errors", "score", "score_stderr", "output_tokens", "nfe"]
SAMPLE_COLUMNS = ["case_id", "doc_id", "repeat", "text", "output_ids", "score", "nfe", "error"]


def contents(store):
    results = raybench.open_results(store)
    cases, samples = results.cases().select(CASE_COLUMNS), results.samples(columns=SAMPLE_COLUMNS)
    # The log's path is among the settings, so ids differ between folders. The order does not.
    return cases.drop_columns("case_id").to_pylist(), samples.drop_columns("case_id").to_pylist()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("calm"))
    assert cli("run", bench.sweep(eval={"num_fewshot": 2}, grid=GRID), "--out", bench.store).returncode == 0
    return contents(bench.store)


@pytest.mark.parametrize("seed", first_in_ci(*range(int(os.environ.get("RAYBENCH_CHAOS_RUNS", "3")))))
def test_the_store_equals_an_undisturbed_runs(three_nodes, bench, undisturbed, seed):
    luck = random.Random(seed)
    nodes, workers = three_nodes
    resources = {"device": ("gpu", "npu")[seed % 2], "hang_timeout_s": 4, "start_timeout_s": 60}
    sweep = bench.sweep(
        {"max_num_reqs": 2}, {"num_fewshot": 2}, backend_args={"delay_s": 0.12}, grid=GRID, resources=resources
    )
    faults = luck.sample(["kill", "kill", "hang", "remove", "add", "driver"], 6)
    moments = sorted(luck.sample(range(1, SAMPLES * 2 // 3), len(faults)))

    def working_engine():
        recent = {answer["pid"] for answer in bench.events("answer") if answer["at"] > time.time() - 0.5}
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            engine = psutil.Process(luck.choice(sorted(recent)))
            return engine if engine.status() not in ("stopped", "zombie") else None

    driver, stopped = bench.start(sweep, "--address", nodes.address), []
    try:
        for moment, fault in zip(moments, faults, strict=True):
            wait_for(lambda moment=moment: bench.stored_samples() >= moment, 180)
            assert driver.poll() is None
            if fault == "kill":
                wait_for(working_engine).kill()
            elif fault == "hang":
                stopped.append(wait_for(working_engine))
                stopped[-1].send_signal(signal.SIGSTOP)
            elif fault == "remove":
                nodes.remove(workers.pop(luck.randrange(len(workers))))
            elif fault == "add":
                workers.append(nodes.add(4))
            else:
                driver.kill()
                driver.wait()
                driver = bench.start(sweep, "--address", nodes.address)
        assert driver.wait(300) == 0, (bench.folder / "output.txt").read_text()
    finally:
        driver.kill()
        for engine in stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                engine.kill()

    assert contents(bench.store) == undisturbed
    assert bench.stored_samples() == SAMPLES
