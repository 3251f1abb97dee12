"""Failures stay local, are told at once, and are never wrong answers."""

import logging
from collections import Counter

import pytest

import raybench
from raybench.cli import main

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
