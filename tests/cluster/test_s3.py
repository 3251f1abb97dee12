"""A store on a real S3-compatible server."""

import socket
import subprocess
import sys

import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from psutil import pid_exists

import raybench
from tests.analysis.stores import invoke
from tests.kit.workbench import cli, wait_for
from tests.store.kit import generated, infill

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def is_up():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_up)
        options = f"?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{port}"
        pyarrow.fs.FileSystem.from_uri(f"s3://sweeps{options}&allow_bucket_creation=true")[0].create_dir("sweeps")
        yield f"s3://sweeps/store{options}", server
    finally:
        server.kill()
        server.wait()


@pytest.mark.full
def test_a_new_driver_resumes_from_a_bucket_after_the_first_is_killed(bucket, bench):
    bench.store, server = bucket
    sweep = bench.sweep(backend_args={"delay_s": 0.15}, grid={"accept_threshold": [0.5, 0.9]}, resources={"engines": 1})
    driver = bench.start(sweep)
    try:
        wait_for(lambda: bench.stored_samples() >= 13)
    finally:
        driver.kill()
        driver.wait()
    wait_for(lambda: all(not pid_exists(start["pid"]) for start in bench.events("start")))
    stored = bench.stored_samples()
    bench.log.unlink()

    resumed = cli("run", sweep, "--out", bench.store)

    assert resumed.returncode == 0, resumed.stderr
    assert (len(bench.events("answer")), bench.stored_samples()) == (60 - stored, 60)
    filesystem, root = pyarrow.fs.FileSystem.from_uri(bench.store)
    assert pq.read_table(f"{root}/cases.parquet", filesystem=filesystem)["status"].to_pylist() == ["done", "done"]
    assert len(raybench.open_results(bench.store).samples()) == 60

    server.kill()
    unreachable = cli("run", sweep, "--out", bench.store)
    assert unreachable.returncode == 2 and "s3://sweeps/store cannot be" in unreachable.stderr


@pytest.mark.full
def test_status_follows_a_run_in_a_bucket(bucket, bench):
    bench.store, _ = bucket
    sweep = bench.sweep(backend_args={"company": 2}, resources={"engines": 1})
    driver = bench.start(sweep)
    try:
        wait_for(lambda: bench.events("start"))
        during = cli("status", bench.store)
        with bench.log.open("a") as log:
            log.write('{"event": "start"}\n')  # the company that the engine waits for
        after = cli("status", bench.store, "--watch")
        assert driver.wait(60) == 0
    finally:
        driver.kill()
        driver.wait()

    assert "is alive.\n0%  documents 0/30  cases 1\n" in during.stdout
    assert after.stdout.startswith("run of sweep: finished.\n100%  documents 30/30  cases 1 (1 done)\n")


def test_stores_are_merged_into_and_out_of_a_bucket_and_cases_are_removed_there(bucket, tmp_path, capsys, in_process):
    address, _ = bucket
    merged, inner = (address.replace("/store?", f"/{name}?") for name in ("store-merged", "store/inner"))
    raybench.run(infill([0.3, 0.5]), address)
    raybench.run(infill([0.5, 0.9]), tmp_path / "b")

    assert "overlaps the source" in invoke(capsys, "merge", address, tmp_path / "b", "--out", inner).words
    assert "and 12 samples" in invoke(capsys, "merge", address, tmp_path / "b", "--out", merged).words
    assert "already holds this merge" in invoke(capsys, "merge", address, tmp_path / "b", "--out", merged).words
    assert invoke(capsys, "rm", merged, "--where", "accept_threshold=0.5", "--yes").status == 0

    assert len(raybench.open_results(merged).samples()) == 8
    assert generated(infill([0.3, 0.5, 0.9]), merged) == 4
