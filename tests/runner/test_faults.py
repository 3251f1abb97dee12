"""Failures stay local, are told at once, and are never wrong answers."""

import errno
import logging
import os
import shutil
import signal
import threading
from collections import Counter

import pytest

import raybench
from raybench.cli import main
from raybench.runner import jobs
from raybench.store.writer import StoreWriter

pytestmark = pytest.mark.usefixtures("in_process")


def test_failed_cases_are_printed_as_they_happen_and_the_others_finish(bench, capfd):
    faults = [
        {"when": {"block_size": 2}, "at": "start", "do": "oom"},
        {"when": {"block_size": 4}, "do": "the kernel does not like 4"},
    ]
    sweep = bench.sweep(
        eval={"dataset_limit": 4}, backend_args={"faults": faults}, grid={"block_size": [1, 2, 3, 4, 5]}
    )

    with pytest.raises(SystemExit) as exit:
        main(["run", str(sweep), "--out", str(bench.store)])

    assert exit.value.code == 1
    cases = bench.cases()
    assert [case["status"] for case in cases] == ["done", "failed", "done", "failed", "done"]
    assert "Traceback" in cases[1]["error"] and "MemoryError: out of memory" in cases[1]["error"]
    assert "Traceback" in cases[3]["error"] and "does not like 4" in cases[3]["error"]
    assert (cases[1]["score"], cases[1]["tpf"], cases[1]["output_tokens"]) == (None, None, None)
    before_the_end = capfd.readouterr().err.partition("5 cases in")[0]
    assert "(block_size=2) failed: MemoryError: out of memory" in before_the_end
    assert "(block_size=4) failed: ValueError: the kernel does not like 4" in before_the_end


@pytest.mark.slow
@pytest.mark.usefixtures("warm_ray")
def test_a_case_that_kills_a_shared_engine_does_not_take_its_batch_mates_along(bench):
    faults = [{"when": {"accept_threshold": 0.5}, "do": "kill"}]
    settings = {"eval": {"dataset_limit": 4}, "grid": {"accept_threshold": [0.3, 0.5, 0.7]}}

    results = raybench.run(bench.sweep(backend_args={"faults": faults}, **settings), bench.store)

    assert results.cases()["status"].to_pylist() == ["done", "failed", "done"]
    assert "the engine's process died" in results.cases()["error"][1].as_py()
    assert len(bench.events("start")) <= 8

    answers = len(bench.events("answer"))
    (bench.folder / "spent").touch()
    faults[0]["once"] = str(bench.folder / "spent")
    results = raybench.run(bench.sweep(backend_args={"faults": faults}, **settings), bench.store)
    assert results.cases()["status"].to_pylist() == ["done"] * 3
    assert len(bench.events("answer")) == answers + 4


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.usefixtures("warm_ray")
@pytest.mark.parametrize("fault", ["kill", "hang"])
def test_an_engine_lost_in_its_second_batch_leaves_no_gap_and_no_duplicate(bench, fault):
    faults = [{"prompt": "<6>", "do": fault, "once": str(bench.folder / "once")}]
    resources = {"engines": 1, "hang_timeout_s": 2}
    sweep = bench.sweep(
        {"max_num_reqs": 2}, {"dataset_limit": 12}, backend_args={"faults": faults}, resources=resources
    )

    results = raybench.run(sweep, bench.store)

    assert results.cases()["status"].to_pylist() == ["done"]
    assert results.samples()["doc_id"].to_pylist() == list(range(12))
    assert (bench.stored_samples(), len(bench.events("start"))) == (12, 2)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.usefixtures("warm_ray")
def test_an_engine_that_dies_in_its_second_batch_every_time_fails_the_case(bench):
    faults = [{"prompt": f"<{n}>", "do": "kill"} for n in range(4, 12)]
    sweep = bench.sweep({"max_num_reqs": 2}, {"dataset_limit": 12}, backend_args={"faults": faults})

    (case,) = raybench.run(sweep, bench.store).cases().to_pylist()

    assert (case["status"], case["n_docs"]) == ("failed", 4)
    assert len(bench.events("start")) <= 8


@pytest.mark.slow
@pytest.mark.usefixtures("warm_ray")
def test_a_document_that_kills_every_engine_is_isolated_and_named(bench):
    sweep = bench.sweep(eval={"dataset_limit": 8}, backend_args={"faults": [{"prompt": "<5>", "do": "kill"}]})

    results = raybench.run(sweep, bench.store)

    (case,) = results.cases().to_pylist()
    assert (case["status"], case["n_docs"], case["n_errors"]) == ("partial", 7, 1)
    assert case["error"].startswith("document 5: each engine that was given this document failed")
    assert len(bench.events("start")) == 4


def test_a_prompt_that_is_too_long_is_named_and_not_scored(bench, caplog):
    bench.model(text="#### 1")
    bench.task(rows=[{"question": f"{n} " + "word " * (200 if n == 2 else 5), "answer": "1"} for n in range(6)])
    sweep = bench.sweep({"max_model_len": 128})

    with caplog.at_level(logging.WARNING):
        results = raybench.run(sweep, bench.store)

    (case,) = results.cases().to_pylist()
    assert (case["status"], case["n_docs"], case["n_errors"], case["score"]) == ("partial", 5, 1, 1.0)
    assert "document 2: prompt too long: 203 tokens" in case["error"] and "document 2: prompt too long" in caplog.text
    sample = results.samples().to_pylist()[2]
    assert (sample["score"], sample["text"], sample["input_tokens"]) == (None, None, 203)
    assert raybench.run(sweep, bench.store).cases() == results.cases()
    assert len(bench.events("start")) == 1


def test_engines_that_start_together_get_their_own_port_and_name(bench):
    faults = [{"at": "start", "do": "collide", "once": str(bench.folder / "once")}]
    options = {"faults": faults, "company": 5}
    sweep = bench.sweep(eval={"dataset_limit": 2}, backend_args=options, grid={"block_size": [1, 2, 3, 4]})

    results = raybench.run(sweep, bench.store)

    assert results.cases()["status"].to_pylist() == ["done"] * 4
    starts = bench.events("start")
    assert [len(Counter(start[key] for start in starts)) for key in ("port", "name")] == [5, 5] == [len(starts)] * 2
    elsewhere = raybench.load_sweep(sweep, {"master_port": 4000, "shm_name": "mine"})
    assert [row["case_id"] for row in raybench.plan(elsewhere)] == results.cases()["case_id"].to_pylist()


def test_an_answer_that_is_not_valid_unicode_is_stored(bench):
    bench.model(text="\ud83d #### 1")
    results = raybench.run(bench.sweep(eval={"dataset_limit": 1}), bench.store)
    assert results.samples()["text"].to_pylist() == ["? #### 1"]


def test_documents_that_crash_their_engine_fail_only_their_own_task(bench, caplog):
    """All three tasks have one generation key, and `twin` asks the good questions of `bad` as well."""
    good = [{"question": f"Is {n} fine?", "answer": "1"} for n in range(6)]
    bench.task("bad", [{"question": f"Is {n} poison?", "answer": "1"} for n in range(3)] + good)
    bench.task("twin", good)
    faults = [{"prompt": "poison", "do": "the engine broke"}]
    sweep = bench.sweep(
        {"max_num_reqs": 1},
        {"dataset_name": ["bad", "sums", "twin"], "dataset_limit": 9},
        backend_args={"faults": faults},
        resources={"engines": 1, "max_retries": 0},
    )

    bad, sums, twin = raybench.run(sweep, bench.store).cases().to_pylist()

    assert (bad["status"] != "done", sums["status"], twin["status"]) == (True, "done", "done")
    assert bad["case_id"] in caplog.text and sums["case_id"] not in caplog.text


def test_a_warning_names_the_case_whose_document_it_is(bench, caplog):
    bench.task("long", [{"question": "word " * 200, "answer": "1"}])

    results = raybench.run(bench.sweep({"max_model_len": 128}, {"dataset_name": ["sums", "long"]}), bench.store)

    assert f"case {results.cases()['case_id'][1]} (long), long document 0: prompt too long" in caplog.text


def test_an_engine_that_one_cases_live_setting_keeps_from_starting_starts_for_the_others(bench):
    faults = [{"when": {"accept_threshold": 0.3}, "at": at, "do": "a bad rule"} for at in ("start", "step")]
    sweep = bench.sweep(
        eval={"dataset_limit": 3}, backend_args={"faults": faults}, grid={"accept_threshold": [0.3, 0.5]}
    )

    assert raybench.run(sweep, bench.store).cases()["status"].to_pylist() == ["failed", "done"]


@pytest.mark.parametrize("at", ["start", "step"])
def test_an_engine_that_runs_out_of_memory_is_tried_with_fewer_requests(bench, caplog, at):
    faults = [{"when": {"max_num_reqs": size}, "at": at, "do": "oom"} for size in (128, 64, 32)]
    sweep = bench.sweep(backend_args={"faults": faults}, resources={"engines": 1, "max_retries": 0})

    results = raybench.run(sweep, bench.store)

    assert results.cases()["status"].to_pylist() == ["done"]
    assert [start["max_num_reqs"] for start in bench.events("start")] == [128, 64, 32, 16]
    assert "max_num_reqs=16 in place of 32" in caplog.text
    assert raybench.run(sweep, bench.store).runs()[-1]["samples_generated"] == 0


@pytest.mark.parametrize(("at", "timing", "most"), [("start", False, 4), ("step", False, 8), ("start", True, 1)])
def test_an_engine_that_never_has_enough_memory_stops_reloading_and_names_the_settings(bench, at, timing, most):
    sweep = bench.sweep({"max_num_reqs": 8}, backend_args={"faults": [{"at": at, "do": "oom"}]}, timing=timing)

    (case,) = raybench.run(sweep, bench.store).cases().to_pylist()

    assert case["status"] == "failed" and len(bench.events("start")) <= most
    advice = case["error"].splitlines()[0]
    assert all(name in advice for name in ("out of memory", "gpu_memory_utilization", "max_num_reqs", "num_pages"))


def test_engines_grow_back_once_the_document_that_exhausted_them_is_given_up(bench):
    sweep = bench.sweep(
        {"max_num_reqs": 4}, backend_args={"faults": [{"prompt": "<9>", "do": "oom"}]}, resources={"engines": 1}
    )

    (case,) = raybench.run(sweep, bench.store).cases().to_pylist()

    sizes = [start["max_num_reqs"] for start in bench.events("start")]
    assert (case["n_docs"], case["n_errors"], sizes[:3], sizes[-1]) == (29, 1, [4, 2, 1], 4)


def test_sigterm_ends_the_pause_of_a_full_disk_at_once(bench, monkeypatch):
    def full(descriptor):
        if bench.events("answer") and threading.current_thread() is threading.main_thread():
            tries.append(descriptor)
            if len(tries) == 1:
                signal.raise_signal(signal.SIGTERM)
            raise OSError(errno.ENOSPC, "No space left on device")

    tries = []
    monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(KeyboardInterrupt):
        raybench.run(bench.sweep(), bench.store)

    assert len(tries) < 5  # a pause tries once a second, for two minutes


def test_a_store_that_is_moved_or_copied_during_a_run_resumes_at_its_new_place(bench):
    moved, copy = bench.folder / "moved", bench.folder / "copy"
    sweep = bench.sweep(backend_args={"delay_s": 0.05}, resources={"engines": 1})

    def meddle(progress):
        if progress.samples_done and not copy.exists():
            with StoreWriter(shutil.copytree(bench.store, copy)):  # while the driver of the original lives
                bench.store.rename(moved)

    with pytest.raises(raybench.RunError, match="was moved"):
        raybench.run(sweep, bench.store, _on_progress=meddle)

    assert not bench.store.exists()
    run = raybench.run(sweep, moved).runs()[-1]
    assert run["samples_reused"] > 0 and run["samples_reused"] + run["samples_generated"] == 30


def test_a_sweep_or_a_search_past_the_limits_is_refused(bench, monkeypatch):
    with pytest.raises(raybench.ConfigError, match=r"trials.*1,?000,?000\b"):
        raybench.search(bench.sweep(), bench.store, budget={"trials": 10**9})
    monkeypatch.setattr(jobs, "MOST_SAMPLES", 59)
    with pytest.raises(raybench.ConfigError, match="2 cases have 60 samples, and the limit is 59"):
        raybench.run(bench.sweep(grid={"block_size": [1, 2]}), bench.store)
    assert not bench.store.exists()
