"""The store's parts, its lock, and what happens when it cannot be written."""

import errno
import json
import os
import threading
import time

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raybench
from raybench.store import case_table, lease, parts, schema, writer
from raybench.store.files import Files
from raybench.store.writer import StoreWriter

NUMBERS = pa.schema([("n", pa.int64())])


def numbers(files):
    return [n for part in parts.scan(files, "t") for n in part["n"].to_pylist()]


@given(st.lists(st.integers(1, 50) | st.sampled_from(["merge", "crash"]), max_size=40))
def test_rows_are_read_once_and_in_order_through_merges_and_crashes(tmp_path_factory, steps):
    files = Files(tmp_path_factory.mktemp("parts"))
    table, written = parts.Appender(files, "t", NUMBERS, "w"), 0
    for step in steps:
        if step == "crash":
            table = parts.Appender(files, "t", NUMBERS, "w")
        elif step == "merge":
            table.compact(closing=True)
        else:
            for n in range(written, written + step):
                table.append((n,))
            written += step
            table.flush()
            table.compact()
    assert numbers(files) == list(range(written))


def test_a_reader_beside_a_merging_writer_sees_no_duplicate_and_no_gap(tmp_path):
    files = Files(tmp_path)
    table = parts.Appender(files, "t", NUMBERS, "w")

    def write():
        for n in range(300):
            table.append((n,))
            table.flush()
            table.compact()

    writing = threading.Thread(target=write)
    writing.start()
    seen = []
    while writing.is_alive():
        seen.append(numbers(files))

    assert all(rows == list(range(len(rows))) for rows in seen) and len(set(map(len, seen))) > 3
    assert len(parts.list_parts(files, "t")[0]) < 30


def test_columns_whose_types_differ_between_sweeps_keep_their_values():
    tables = [case_table.from_rows([{"case_id": "a", "task_args.x": x}], ["task_args.x"]) for x in (1, None, 0.5)]
    assert case_table.concat(tables)["task_args.x"].to_pylist() == [1.0, None, 0.5]
    tables.append(case_table.from_rows([{"case_id": "b", "task_args.x": "auto"}], ["task_args.x"]))
    assert case_table.concat(tables)["task_args.x"].to_pylist() == ["1", None, "0.5", "auto"]


def test_a_store_of_a_newer_format_is_refused_untouched(tmp_path):
    (tmp_path / "store.json").write_text(json.dumps({"format": schema.FORMAT + 1}))
    for use in (raybench.open_results, StoreWriter):
        with pytest.raises(raybench.ConfigError, match="Upgrade raybench"):
            use(tmp_path)
    assert os.listdir(tmp_path) == ["store.json"]


def test_someone_elses_table_is_not_overwritten(tmp_path):
    (tmp_path / "cases.parquet").write_text("mine")
    with pytest.raises(raybench.ConfigError, match="is no raybench store"):
        StoreWriter(tmp_path)


def test_of_drivers_that_start_together_one_gets_the_store(tmp_path):
    held = []

    def start():
        try:
            held.append(StoreWriter(tmp_path))
        except raybench.ConfigError as error:
            held.append(error)

    drivers = [threading.Thread(target=start) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, drivers))

    (winner,) = [each for each in held if isinstance(each, StoreWriter)]
    winner.__exit__()


def test_a_lease_from_another_host_holds_while_it_is_renewed_and_is_taken_once_it_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 1.2)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lease, "_machine", lambda: "another host")
        remote = lease.Lease(Files(tmp_path), "remote")
    remote.acquire()
    with pytest.raises(raybench.ConfigError, match="in use by another driver"):
        StoreWriter(tmp_path)

    with remote._lock:  # frozen
        ours = StoreWriter(tmp_path)

    with ours, pytest.raises(raybench.RunError, match="taken over"):
        remote.confirm()
    remote.release()


def test_a_driver_that_waits_for_the_lock_writes_no_name_twice(tmp_path, monkeypatch):
    names, write = [], Files.write
    with StoreWriter(tmp_path), monkeypatch.context() as patch:
        patch.setattr(Files, "write", lambda files, name, data: names.append(name) or write(files, name, data))
        with pytest.raises(raybench.ConfigError, match="in use by another driver"):
            lease.Lease(Files(tmp_path), "second").acquire()
    tries = [name for name in names if "second" in name]
    assert len(tries) == len(set(tries)) > 1


def test_a_full_disk_pauses_then_stops_and_damages_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writer, "PATIENCE_S", 1.5)
    full_until, fsync = [0.0], os.fsync

    def sync(descriptor):
        if time.monotonic() < full_until[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(raybench.RunError, match=r"No space left.*resume"), StoreWriter(tmp_path) as store:
        for key, seconds in (("paused", 0.3), ("stopped", 60)):
            full_until[0] = time.monotonic() + seconds
            store.timings.append((key, "{}"))
            store.flush()

    assert "Paused" in caplog.text and "can be written again" in caplog.text
    assert [part["generation_key"].to_pylist() for part in parts.scan(Files(tmp_path), "timings")] == [["paused"]]
    assert not list(tmp_path.rglob("*.tmp"))


def test_credentials_in_an_address_are_not_shown():
    assert Files("s3://key:secret@bucket/a?region=us-east-1&endpoint_override=127.0.0.1:9").label == "s3://bucket/a"
