"""Nothing is generated twice, and nothing stale is served."""

import logging
from dataclasses import replace

import duckdb
import pandas
import pytest

import raybench
from raybench import api
from tests.kit.in_process import ThreadActor, ThreadPool

pytestmark = pytest.mark.usefixtures("in_process")

ONES = [{"question": f"What is {n} / {n}?", "answer": "1"} for n in range(1, 7)]


def scores(results):
    return results.cases()["score"].to_pylist()


def test_changed_weights_or_settings_are_never_served_old_answers(bench):
    bench.task(rows=ONES)
    bench.model("right", text="#### 1", tokens=99)
    bench.model("wrong", text="#### 2")

    def run(model, max_tokens=32):
        before = len(bench.events("answer"))
        results = raybench.run(bench.sweep({"model_path": model}, {"max_tokens": max_tokens}), bench.store)
        return scores(results), len(bench.events("answer")) - before

    assert run("right") == ([1.0], 6)
    assert run("wrong") == ([0.0], 6)
    assert run("right", max_tokens=64) == ([1.0], 6)
    assert run("right") == ([1.0], 0)
    assert len(bench.events("start")) == 3
    assert len(bench.cases()) == 3

    bench.model("right", text="#### 3", tokens=99)
    assert run("right") == ([0.0], 6)
    assert sorted(case["score"] for case in bench.cases()) == [0.0, 0.0, 1.0]


def test_extending_a_sweep_generates_only_what_is_new(bench):
    def run(thresholds, limit, **options):
        sweep = bench.sweep(eval={"dataset_limit": limit, "num_fewshot": 2}, grid={"accept_threshold": thresholds})
        return raybench.run(sweep, bench.store, **options)

    run([0.5, 0.9], 4)
    assert len(bench.events("answer")) == 8
    assert [row["n_stored"] for row in raybench.plan(bench.folder / "sweep.yaml", bench.store)] == [4, 4]
    results = run([0.9, 0.7, 0.5], 6)
    assert len(bench.events("answer")) == bench.stored_samples() == 18
    assert results.cases()["n_docs"].to_pylist() == [6, 6, 6]
    assert (results.runs()[-1]["samples_generated"], results.runs()[-1]["samples_reused"]) == (10, 8)

    run([0.5], 6, fresh=True)
    run([0.5], 6)
    assert len(bench.events("answer")) == 24

    table = pandas.read_parquet(bench.store / "cases.parquet")
    assert sorted(table["accept_threshold"]) == [0.5, 0.7, 0.9]
    query = f"select count(*), min(typeof(accept_threshold)) from '{bench.store}/cases.parquet' where status = 'done'"
    assert duckdb.sql(query).fetchall() == [(3, "DOUBLE")]
    first = raybench.open_results(bench.store, sweep=results.sweeps()[0]["id"])
    assert (len(first.cases()), len(first.samples())) == (2, 8)


def test_a_changed_prompt_is_generated_again_and_the_others_are_not(bench, caplog):
    caplog.set_level(logging.INFO)
    bench.task(rows=ONES)
    raybench.run(bench.sweep(), bench.store)
    bench.task(rows=[{"question": "A new first question?", "answer": "1"}, *ONES[:-1]])

    results = raybench.run(bench.sweep(), bench.store)

    assert [event["prompt"] for event in bench.events("answer")[6:]] == ["Question: A new first question?\nAnswer:"]
    assert results.samples()["doc_id"].to_pylist() == list(range(6))
    assert "the prompts of sums have changed, so the samples of 1 documents" in caplog.text


def test_equivalent_cases_are_generated_once_unless_shortcuts_are_off(bench):
    sweep = bench.sweep(eval={"dataset_limit": 3}, grid={"page_size": [16, 32], "accept_threshold": [0.5, 0.9]})

    results = raybench.run(sweep, bench.store, verify=True)

    rows = results.cases().to_pylist()
    assert [row["same_as"] for row in rows] == [None, None, rows[0]["case_id"], rows[1]["case_id"]]
    assert [row["tpf"] for row in rows] == [12 / 7, 12 / 11] * 2
    assert (bench.stored_samples(), len(results.samples()), len(bench.events("start"))) == (6, 12, 1 + 3)

    raybench.run(sweep, bench.store, shortcuts=False)
    assert (bench.stored_samples(), len(bench.events("start"))) == (18, 4 + 4)


def test_verify_fails_when_a_backends_claim_is_false(bench, monkeypatch):
    from tests.kit.scripted import ScriptedBackend

    true_claims = ScriptedBackend.simplify
    monkeypatch.setattr(ScriptedBackend, "simplify", lambda *given: true_claims(*given) | {"accept_threshold": None})
    sweep = bench.sweep(eval={"dataset_limit": 3}, grid={"accept_threshold": [0.5, 0.9]})

    with pytest.raises(raybench.RunError, match=r"(?s)3 of 6 samples differ.*accept_threshold=0.9.*nfe"):
        raybench.run(sweep, bench.store, verify=True)


class HoldingActor(ThreadActor):
    is_stopped = False

    def stop(self, *, gently):
        self.is_stopped = True
        super().stop(gently=gently)


class OneDevicePool(ThreadPool):
    """As on Ray, the device is not free while an engine holds it."""

    def start(self, spec, node_id):
        self._actors.append(HoldingActor(spec))
        return self._actors[-1]

    def refresh(self):
        (node,) = self.nodes.by_id.values()
        is_held = not all(actor.is_stopped for actor in self._actors)
        self.nodes.update([replace(node, free={} if is_held else node.resources)])


def test_verify_gets_the_device_of_an_engine_whose_last_answer_needed_no_scorer(bench, monkeypatch):
    sweep = bench.sweep({"max_num_reqs": 1}, {"dataset_limit": 6}, resources={"placement_timeout_s": 60})
    raybench.run(sweep, bench.store)
    monkeypatch.setattr(api, "pool_for", lambda sweep, address: OneDevicePool(sweep.resources, cores=1))

    results = raybench.run(sweep, bench.store, fresh=True, verify=True)

    assert (results.runs()[-1]["engine_starts"], len(bench.events("answer"))) == (2, 6 + 6 + 4)


def test_a_damaged_part_is_named_and_generated_again(bench, caplog):
    sweep = bench.sweep(eval={"dataset_limit": 8})
    before = raybench.run(sweep, bench.store).samples(columns=["doc_id", "text", "score"])
    part = sorted((bench.store / "samples").iterdir())[0]
    part.write_bytes(part.read_bytes()[:-9])

    with caplog.at_level(logging.WARNING):
        assert len(raybench.open_results(bench.store).samples()) < 8
        after = raybench.run(sweep, bench.store).samples(columns=["doc_id", "text", "score"])

    assert caplog.text.count(f"{part.name} is damaged") == 2
    assert after == before


def test_when_and_how_surely_each_token_was_accepted_is_stored_and_given_on_request(bench):
    bench.model(tokens=3, nfe=2)
    results = raybench.run(bench.sweep(eval={"dataset_limit": 1}), bench.store)

    (sample,) = results.samples(columns=["accepted_at", "confidence"]).to_pylist()

    assert sample == {"accepted_at": [1, 2, 1], "confidence": [1844 / 2048] * 3}
    assert "confidence" not in results.samples().column_names


def test_a_stored_reply_that_was_no_answer_is_generated_again(bench, monkeypatch):
    from tests.kit.scripted import ScriptedEngine

    sweep, step = bench.sweep(eval={"dataset_limit": 2}), ScriptedEngine.step
    with monkeypatch.context() as patch:
        patch.setattr(ScriptedEngine, "step", lambda self: [replace(step(self)[0], text="", finish_reason="abort")])
        raybench.run(sweep, bench.store)

    samples = raybench.run(sweep, bench.store).samples()

    assert samples["finish_reason"].to_pylist() == ["eos_token_generated"] * 2 and all(samples["text"].to_pylist())


def test_a_timed_case_runs_alone_in_rounds_and_reuses_nothing(bench):
    settings = {"eval": {"dataset_limit": 5}, "grid": {"accept_threshold": [0.5, 0.9]}, "resources": {"engines": 1}}
    raybench.run(bench.sweep(**settings), bench.store)
    sweep = bench.sweep(backend_args={"delay_s": 0.01}, timing=True, **settings)

    results = raybench.run(sweep, bench.store)

    warm_up, rounds = 4, 3 * 5
    timed = [event["accept_threshold"] for event in bench.events("answer")[10:]]
    assert timed == [0.5] * (warm_up + rounds) + [0.9] * (warm_up + rounds)
    for case in results.cases().to_pylist():
        assert case["output_tokens_per_s"] == pytest.approx(case["output_tokens"] / case["duration_s"])
        assert case["output_tokens_per_s_min"] <= case["output_tokens_per_s"] <= case["output_tokens_per_s_max"]
        assert 0 < case["ttft_p50_s"] <= case["latency_p50_s"] <= case["latency_p99_s"] <= case["duration_s"]
    assert all(results.samples()["latency_s"].to_pylist())
    assert raybench.run(sweep, bench.store).cases() == results.cases()
