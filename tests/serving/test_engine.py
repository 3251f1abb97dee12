"""The server engine against a scripted server, with no Ray."""

import base64
import contextlib
import itertools
import json
import sys
import time

import psutil
import pytest

import raybench
from raybench.cluster.timing import load_of, measure, poisson_arrivals
from raybench.config.settings import Settings
from raybench.engines import Request, Seat
from raybench.engines.server.backend import ServerBackend
from raybench.records import MAX_TOKENS, Prompt
from tests.kit.contract import answers_to
from tests.kit.workbench import wait_for
from tests.serving.scripted_server import COMMAND, free_port, running, seen_by


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**written):
            sweep = {"backend": "server", "model_path": "m", "max_tokens": 3, "backend_args.log_dir": str(tmp_path)}
            settings = Settings(raybench.load_sweep(sweep | written).common.values)
            engine = ServerBackend().start(settings, Seat(port=free_port(), name="server"))
            stack.callback(engine.close)
            engine.requests = lambda *texts: [
                Request(n, Prompt(n, text, ("Q:",), is_messages=text.startswith("[")), settings)
                for n, text in enumerate(texts)
            ]
            engine.ask = lambda *texts: answers_to(engine, engine.requests(*texts))
            return engine

        yield start


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_both_protocols_give_text_and_usage_and_no_nfe(start):
    with running() as url:
        answers = start(base_url=url).ask("one two", json.dumps([{"role": "user", "content": "one two"}]))
        seen = seen_by(url)["requests"]

    for answer in answers:
        assert (answer.text, answer.input_tokens, answer.output_tokens) == ("#### 1 é", 2, 3)
        assert answer.nfe is None and answer.finish_reason == MAX_TOKENS
    assert {request["path"] for request in seen} == {"/v1/completions", "/v1/chat/completions"}
    assert all(request["body"]["model"] == "m" and request["body"]["stop"] == ["Q:"] for request in seen)


def test_a_whole_reply_is_read_with_its_nfe(start):
    with running() as url:
        (answer,) = start(base_url=url, **{"backend_args.stream": False}).ask("one")
    assert (answer.text, answer.nfe, answer.first_token_at) == ("#### 1 é", 3, None)


def test_diffulex_is_asked_in_its_own_way_and_for_nothing_that_it_would_ignore(start):
    with running("--owner", "diffulex") as url:
        start(base_url=url).ask("one")
        (refused,) = start(base_url=url, **{"backend_args.extra_body": {"top_k": 5}}).ask("one")
        (seen,) = seen_by(url)["requests"]
    assert (seen["path"], seen["body"]["stream_mode"]) == ("/generate", "block_append")
    assert "would ignore top_k" in refused.error


@pytest.mark.parametrize("text", ["THINK", "THINK QUIETLY"])
def test_a_stop_string_inside_reasoning_does_not_end_the_reply(start, text):
    with running() as url:
        engine, chat = start(base_url=url), json.dumps([{"role": "user", "content": text}])
        assert [engine.ask(chat)[0].text for _ in range(2)] == ["#### 1 é"] * 2
        assert ["stop" in request["body"] for request in seen_by(url)["requests"]] == [True, False, False]


def test_a_seed_that_is_refused_is_left_out(start):
    with running("--diffusion") as url:
        assert start(base_url=url, temperature=0.5).ask("one")[0].text == "#### 1 é"
        assert seen_by(url)["requests"][-1]["body"]["temperature"] == 0.5


def test_a_request_that_comes_back_in_an_error_shows_no_secret(start):
    with running() as url:
        extra = {"backend_args.extra_body": {"secretKey": 'Zq81-"body"'}}
        (answer,) = start(base_url=url.replace("//", "//me:Zq81-url@"), **extra).ask("ECHO")
    assert "Basic ***" in answer.error and "Zq81" not in answer.error
    assert base64.b64encode(b"me:Zq81-url").decode() not in answer.error


@pytest.mark.parametrize(
    ("text", "load", "note"),
    [
        ("SHORT", {}, "12 output tokens were asked for with ignore_eos, and 8 came"),
        ("a", {"batch_size": 8}, "batch_size is 8, and there were only 4 requests"),
        ("a", {"batch_size": 1, "request_rate": 1000}, "3 of 4 requests were sent later than request_rate says"),
        ("a", {"batch_size": 4, "request_rate": 1000}, None),
    ],
)
def test_a_measurement_says_when_its_load_was_not_the_one_named(start, text, load, note):
    with running("--first-s", 0.02) as url:
        engine = start(base_url=url, num_prompts=4, timing=True, timing_rounds=1, ignore_eos=True, **load)
        said = measure(engine, load_of(engine.requests(*[text] * 4), 2), lambda: None).metrics["timing_note"] or ""
    notes = [each for each in said.split("; ") if each and "bottleneck" not in each]
    assert [each.startswith(note) for each in notes] == ([True] if note else [])


def test_sglang_gets_its_thresholds_in_a_file(start, tmp_path):
    start(serve_cmd=COMMAND, serve_args={"--dllm-algorithm-config": {"threshold": 0.8}})
    assert str(tmp_path / "server.yaml") in wait_for((tmp_path / "server.log").read_text)
    assert json.loads((tmp_path / "server.yaml").read_text()) == {"threshold": 0.8}


def test_no_more_than_max_num_reqs_are_in_flight(start):
    with running("--first-s", 0.1) as url:
        start(base_url=url, max_num_reqs=3).ask(*map(str, range(8)))
        assert seen_by(url)["most_running"] == 3


def test_passing_faults_are_retried_and_lasting_ones_become_errors(start):
    texts = ["FAIL 429 1", "FAIL 503 1", "CUT 1", "ABORT 1", "FAIL 500 9", "CUT 9", "ABORT 9", "FAIL 404 9", "SILENT"]
    with running() as url:
        answers = start(base_url=url, **{"backend_args.retries": 1, "backend_args.request_timeout_s": 0.5}).ask(*texts)
        prompts = [request["body"]["prompt"] for request in seen_by(url)["requests"]]

    assert [(answer.text, answer.error) for answer in answers[:4]] == [("#### 1 é", None)] * 4
    causes = ["answered 500", "was cut", "finish_reason abort", "answered 404", "silent"]
    for answer, words in zip(answers[4:], causes, strict=True):
        assert words in answer.error and not answer.text
    assert [prompts.count(text) for text in texts] == [2, 2, 2, 2, 2, 2, 2, 1, 2]


def test_the_api_key_comes_from_the_environment_and_shows_in_no_error(start, monkeypatch):
    with running("--api-key", "right-key") as url:
        monkeypatch.setenv("OPENAI_API_KEY", "right-key")
        assert start(base_url=url).ask("one")[0].error is None
        monkeypatch.setenv("OPENAI_API_KEY", "wrong-key")
        error = start(base_url=url).ask("one")[0].error
    assert "OPENAI_API_KEY" in error and "Bearer ***" in error and "wrong-key" not in error


def test_a_running_server_that_goes_away_ends_the_engine(start):
    with running() as url:
        engine = start(base_url=url, **{"backend_args.retries": 1})
    with pytest.raises(RuntimeError, match="is gone"):
        engine.ask("one")


@pytest.mark.slow
@pytest.mark.alone
def test_a_performance_case_paces_cycles_and_drops_a_field_that_is_refused(start):
    with running("--strict", "--first-s", 0.05) as url:
        engine = start(base_url=url, num_prompts=6, request_rate=10, timing=True, timing_rounds=1, ignore_eos=True)
        measurement = measure(engine, load_of(engine.requests("a", "b", "c", "d"), 8), lambda: None)
        seen = [request["body"] for request in seen_by(url)["requests"]]

    metrics = measurement.metrics
    assert [body["prompt"] for body in seen[:2]] == ["a", "a"] and "ignore_eos" in seen[0], "the warm-up finds out"
    assert sorted(body["prompt"] for body in seen[2:]) == list("aabbcd")
    assert (metrics["n_requests"], metrics["n_failed_requests"], len(measurement.samples)) == (6, 0, 4)
    assert metrics["duration_s"] >= 0.6 and metrics["ttft_p50_s"] >= 0.05
    assert metrics["output_tokens_per_s"] == pytest.approx(18 / metrics["duration_s"])
    assert "refuses ignore_eos" in metrics["timing_note"] and "repeat 4 prompts" in metrics["timing_note"]


def test_an_accuracy_case_never_runs_without_its_ignore_eos(start):
    with running("--strict") as url:
        assert "ignore_eos" in start(base_url=url, ignore_eos=True).ask("a")[0].error


def test_a_server_that_is_faster_than_the_client_is_not_blamed(start):
    with running() as url:
        engine = start(base_url=url, batch_size=64, timing=True, timing_rounds=1)
        measurement = measure(engine, load_of(engine.requests(*map(str, range(64))), 1), lambda: None)
    assert "the client was the bottleneck" in measurement.metrics["timing_note"]


def test_arrivals_are_seeded_and_span_what_the_rate_says():
    arrivals = poisson_arrivals(2000, 4.0, seed=1)
    gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
    assert arrivals == poisson_arrivals(2000, 4.0, seed=1) != poisson_arrivals(2000, 4.0, seed=2)
    assert (arrivals[0], arrivals[-1]) == (0, pytest.approx(500))
    assert sum(gap > 0.25 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.04), "exponential gaps"


@pytest.mark.parametrize(
    "port", [["--port", "{port}"], ["--port=$SERVER_PORT"], ["--port", "${SERVER_PORT}"], ["--port", 1], []]
)
def test_a_started_server_gets_the_allotted_port(start, port):
    assert start(serve_cmd=[*COMMAND, *port]).ask("one")[0].error is None


def test_arguments_reach_the_server_with_no_shell_and_its_log_has_no_secret(start, tmp_path):
    engine = start(
        serve_cmd=[*COMMAND, "--say", "a b; $(c) $MODE $UNKNOWN", "--level", 1, "--api-key", "key-of-the-server"],
        serve_args={"--level": 2, "eager": True},
        envs={"HF_TOKEN": "token-of-the-hub", "MODE": "fast"},
    )

    assert engine.ask("one")[0].error is None
    log = wait_for((tmp_path / "server.log").read_text)
    assert '"a b; $(c) fast $UNKNOWN", "--level", "2", "--api-key", "***", "--eager"' in log
    assert "token: *** mode: fast" in log


@pytest.mark.slow
@pytest.mark.alone
def test_a_failed_start_shows_the_end_of_the_log(start):
    with pytest.raises(RuntimeError, match=r"status 1\. Its log is .*server\.log.*no such model"):
        start(serve_cmd=[sys.executable, "-c", "raise SystemExit('no such model')"])
    with pytest.raises(RuntimeError, match=r"cannot be started.*no-such-program"):
        start(serve_cmd=["no-such-program"])
    with pytest.raises(RuntimeError, match=r"not ready in 0\.3 s"):
        start(serve_cmd=[sys.executable, "-c", "import time; time.sleep(99)"], **{"backend_args.ready_timeout_s": 0.3})


@pytest.mark.slow
def test_a_server_that_dies_is_reported_and_leaves_no_child(start, tmp_path):
    engine = start(serve_cmd=[*COMMAND, "--pids", str(tmp_path / "pids")], **{"backend_args.retries": 1})
    with pytest.raises(RuntimeError, match="out of device memory"):
        engine.ask("DIE")
    wait_for(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()), 20)


@pytest.mark.slow
def test_a_killed_driver_leaves_no_server(bench):
    pids = bench.folder / "pids"
    engine = {"backend": "server", "serve_cmd": [*COMMAND, "--first-s", 200, "--pids", str(pids)]}
    driver = bench.start(bench.sweep(engine | {"backend_args": {"log_dir": "logs"}}))
    try:
        started = wait_for(lambda: pids.exists() and pids.read_text().split(), 200)
        time.sleep(1)
        assert not any(is_gone(int(pid)) for pid in started)
    finally:
        driver.kill()
        driver.wait()
    wait_for(lambda: all(is_gone(int(pid)) for pid in started), 60)
