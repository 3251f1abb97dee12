"""`status`, which knows only the store."""

import json
import shutil
import subprocess
import threading

import pytest

import raybench
from raybench import api
from raybench.runner import session
from raybench.store import lease
from raybench.store.files import Files
from raybench.store.writer import StoreWriter
from tests.analysis.stores import invoke
from tests.kit.workbench import COMMAND, ROOT, cli, wait_for


@pytest.fixture
def old_store(tmp_path):
    return shutil.copytree(ROOT / "tests/store/released/format-1/store", tmp_path / "store")


def row_of(capsys, store, *flags):
    outcome = invoke(capsys, "status", store, "--format", "json", *flags)
    assert outcome.status == 0, outcome.err
    (row,) = json.loads(outcome.out)
    return row


def test_a_finished_store_of_the_first_release_is_read_and_left_untouched(old_store, capsys):
    before = {path: path.stat().st_mtime_ns for path in old_store.rglob("*")}

    row, words = row_of(capsys, old_store, "--watch"), invoke(capsys, "status", old_store).out

    assert (row["state"], row["alive"], row["cases"], row["samples_generated"]) == ("finished", False, 5, 6)
    assert words.startswith("run of sweep: finished.\n") and "this run: samples 6  device time 1s" in words
    assert {path: path.stat().st_mtime_ns for path in old_store.rglob("*")} == before
    assert invoke(capsys, "status", old_store / "nothing").status == 2 and not (old_store / "nothing").exists()


def test_a_driver_on_another_machine_lives_for_as_long_as_it_renews_its_lock(old_store, capsys, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 0.5)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lease, "_machine", lambda: "another host")
        remote = lease.Lease(Files(old_store), "remote")
    remote.acquire()
    starting = row_of(capsys, old_store)

    monkeypatch.setattr(lease, "SILENT_S", 0.2)
    with remote._lock:  # frozen
        frozen = row_of(capsys, old_store)
    remote.release()

    assert [(row["state"], row["alive"]) for row in (starting, frozen)] == [("starting", True), ("dead", False)]


def test_a_search_has_no_time_left_and_is_watched_to_its_end(bench, in_process, capsys, monkeypatch):
    monkeypatch.setattr(api, "_WATCH_EVERY_S", 0.05)
    monkeypatch.setattr(lease, "LEASE_S", 6.0)
    sweep = bench.sweep(backend_args={"company": 2}, grid={"accept_threshold": [0.5, 0.9]}, resources={"engines": 1})
    driver = threading.Thread(target=raybench.search, args=(sweep, bench.store))
    driver.start()
    wait_for(lambda: list(bench.store.glob("runs/*.json")))

    during = row_of(capsys, bench.store)
    with bench.log.open("a") as log:
        log.write('{"event": "start"}\n')  # the company that the engine waits for
    after = row_of(capsys, bench.store, "--watch")
    driver.join()

    assert (during["state"], during["alive"], during["command"], during["left_s"]) == ("running", True, "search", None)
    assert (after["state"], after["samples_generated"]) == ("finished", bench.stored_samples())


def test_the_samples_generated_and_left_are_counted_at_one_moment(bench, in_process, monkeypatch):
    # The run is recorded at every turn, and so between the flushes that bring the display up to date.
    monkeypatch.setattr(session, "_FLUSH_S", 60.0)
    monkeypatch.setattr(session, "_PUBLISH_S", 0.0)
    monkeypatch.setattr(session, "_RECORD_S", 0.0)
    totals, put_run = {}, StoreWriter.put_run

    def put_and_add_up(writer, record):
        put_run(writer, record)
        if progress := record.get("progress"):
            generated = record["samples_generated"]
            totals[generated] = generated + progress["samples"] - progress["samples_done"]

    monkeypatch.setattr(StoreWriter, "put_run", put_and_add_up)
    raybench.run(bench.sweep({"max_num_reqs": 1}, backend_args={"delay_s": 0.03}), bench.store)

    assert max(totals) > 1 and set(totals.values()) == {30}


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize(("how", "state"), [("terminate", "interrupted"), ("kill", "dead")])
def test_watching_ends_with_the_driver_whose_work_then_serves_as_a_pilot(bench, how, state):
    sweep = bench.sweep({"max_num_reqs": 1}, backend_args={"delay_s": 2}, resources={"engines": 1})
    driver = bench.start(sweep)
    try:
        wait_for(lambda: bench.stored_samples() >= 4)
        (during,) = json.loads(cli("status", bench.store, "--format", "json").stdout)
        command = [*COMMAND, "status", bench.store, "--watch", "--format", "json"]
        watcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        first_line = watcher.stderr.readline()
    finally:
        getattr(driver, how)()
        driver.wait(60)
    (after,) = json.loads(watcher.communicate(timeout=60)[0])

    assert (during["state"], during["alive"], during["n_docs_total"], during["engines"]) == ("running", True, 30, 1)
    assert during["samples_generated"] + during["samples_left"] == 30 and during["left_s"] > 0
    assert "is alive" in first_line and (after["state"], after["left_s"]) == (state, None)
    assert 3600 * raybench.plan(sweep, bench.store).device_hours > 30 - bench.stored_samples()


def test_removed_cases_no_longer_count(bench, capsys, in_process):
    raybench.run(bench.sweep(grid={"accept_threshold": [0.5, 0.7, 0.9]}), bench.store)
    invoke(capsys, "rm", bench.store, "--where", "accept_threshold=0.5", "--yes")

    assert "documents 60/60  cases 2 (2 done)" in invoke(capsys, "status", bench.store).out
