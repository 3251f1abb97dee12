"""The command in a process of its own, with its embedded Ray."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import raybench
from raybench.cli import live
from tests.kit.scripted import hashed_answer
from tests.kit.workbench import COMMAND, cli, first_in_ci, wait_for
from tests.runner.test_scores import HashedLM, assert_same_metrics, simple_evaluate


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(
    ("how", "status"),
    first_in_ci((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGHUP, 130)),
)
def test_a_stopped_driver_loses_nothing_and_the_same_command_resumes(bench, how, status):
    thresholds = [0.3, 0.5, 0.7, 0.9]
    sweep = bench.sweep(
        eval={"dataset_limit": 10, "num_fewshot": 2},
        backend_args={"delay_s": 0.4},
        grid={"accept_threshold": thresholds},
        resources={"engines": 2},
    )
    driver = bench.start(sweep)
    wait_for(lambda: bench.stored_samples() >= 13)
    family = psutil.Process(driver.pid).children(recursive=True)
    (ray_folder,) = {
        found for each in family for found in re.findall(r"=(/\S*/rb\w+)/session", " ".join(each.cmdline()))
    }
    stopped_at = time.time()
    (os.killpg if how in (signal.SIGINT, signal.SIGHUP) else os.kill)(driver.pid, how)  # a terminal's reach the group

    assert driver.wait(60) == status
    wait_for(lambda: all(is_gone(start["pid"]) for start in bench.events("start")), 20)
    if how != signal.SIGKILL:
        wait_for(lambda: all(is_gone(process.pid) for process in family), 20)
        assert not os.path.exists(ray_folder)
    shutil.rmtree(ray_folder, ignore_errors=True)
    for process in family:  # two of Ray's agents outlive a killed driver by a minute
        if not is_gone(process.pid):
            process.kill()
    assert "Traceback" not in (bench.folder / "output.txt").read_text()
    stored = bench.stored_samples()
    assert sum(answer["at"] < stopped_at - 2 for answer in bench.events("answer")) <= stored < 40
    assert len(raybench.open_results(bench.store).samples()) == stored
    assert "partial" in [case["status"] for case in bench.cases()]

    bench.log.unlink()
    resumed = cli("run", sweep, "--out", bench.store, "--format", "json")

    assert resumed.returncode == 0, resumed.stderr
    assert (len(bench.events("answer")), bench.stored_samples()) == (40 - stored, 40)
    prompts = raybench.open_results(bench.store).samples(columns=["prompt"])["prompt"].to_pylist()[:10]
    for threshold, case in zip(thresholds, json.loads(resumed.stdout), strict=True):
        model = HashedLM(replay=[hashed_answer(prompt, 0 if threshold == 0.9 else threshold) for prompt in prompts])
        assert_same_metrics(case, simple_evaluate(bench, "sums", model, limit=10, num_fewshot=2)["results"]["sums"])


@pytest.mark.slow
def test_a_second_driver_is_refused_while_the_first_goes_on(bench):
    release = bench.folder / "store" / "cases.parquet"
    sweep = bench.sweep(backend_args={"delay_s": 60})
    first = bench.start(sweep)
    try:
        wait_for(release.exists)
        second = cli("run", sweep, "--out", bench.store)
        shown = cli("show", bench.store, "--format", "json")
        assert first.poll() is None
    finally:
        first.terminate()

    assert (second.returncode, first.wait(60)) == (2, 130)
    assert f"in use by another driver (process {first.pid}" in second.stderr
    assert [(row["status"], row["score"]) for row in json.loads(shown.stdout)] == [("partial", None)]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_embedded_ray_stays_on_loopback(bench):
    trace = bench.folder / "trace"
    calls = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o", trace]
    # Without the variables that the test session sets, as on a user's machine.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "HF_UPDATE"))}

    command = [*calls, *COMMAND, "run", bench.sweep(), "--out", bench.store]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    addresses = re.findall(r'sin6?_port=htons\((\d+)\).*?inet_(?:addr|pton)\([^"]*"([^"]+)"', trace.read_text())
    assert len(addresses) > 20
    # Ray picks free ports by binding port 0 for an instant, without listening.
    assert {host for port, host in addresses if port != "0"} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


IMPORTS = """
import sys
from raybench.cli import main
try:
    main(sys.argv[1:])
except SystemExit as exit:
    assert not exit.code, exit.code
heavy = {"ray", "torch", "lm_eval", "optuna", "scipy", "plotly", "raybench.searcher"}
print(*heavy & sys.modules.keys(), file=sys.stderr)
"""


def assert_only_our_lines(text):
    ours = re.compile(r"(notice|warning|error): |\d+%  samples |[\d,]+ cases? in ")
    assert [line for line in text.splitlines() if not ours.match(line)] == []


def test_a_sweep_on_real_ray_prints_only_our_lines_and_light_commands_need_no_ray_or_torch(tmp_path):
    sweep = tmp_path / "thousand.yaml"
    sweep.write_text(
        "{backend: simulated, dataset_name: infill, dataset_limit: 2,"
        " grid: {accept_threshold: {start: 0.001, stop: 1, step: 0.001}}}"
    )

    first_use = os.environ | {"HOME": str(tmp_path)}  # where Ray has no token yet

    def heavy_imports(*arguments):
        done = subprocess.run(
            [sys.executable, "-c", IMPORTS, *arguments], cwd=tmp_path, env=first_use, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        *said, imported = done.stderr.splitlines()
        if arguments[0] == "run":
            assert_only_our_lines("\n".join(said))
        return imported.split()

    assert heavy_imports("run", sweep) == ["ray"]
    for command in (["run", sweep], ["--help"], ["plan", sweep], ["show", "results/thousand"]):
        assert heavy_imports(*command) == []
    cases = raybench.open_results(tmp_path / "results/thousand").cases()
    assert cases["status"].to_pylist() == ["done"] * 1000
    assert set(cases["simulated"].to_pylist()) == {True}


def test_progress_moves_while_no_case_is_finished(bench, in_process):
    sweep = bench.sweep(
        {"max_num_reqs": 1},
        {"dataset_limit": 10},
        backend_args={"delay_s": 0.05, "shared_documents": 1},
        grid={"accept_threshold": [0.1, 0.2, 0.3, 0.4]},
    )
    seen = []

    raybench.run(sweep, bench.store, _on_progress=seen.append)

    lines = [live._line(progress) for progress in seen if progress.samples]
    assert len({line.split()[0] for line in lines if "done" not in line}) >= 3
    assert lines[-1].startswith("100%  samples 40/40  cases 4 (4 done)")


def test_an_address_where_nothing_listens_is_refused_at_once(bench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = cli("run", bench.sweep(), "--out", bench.store, "--address", f"127.0.0.1:{closed.getsockname()[1]}")
    assert (done.returncode, "cannot join a Ray cluster there" in done.stderr) == (2, True)


@pytest.mark.slow
def test_json_stays_alone_on_standard_output_when_an_actor_dies(bench):
    faults = [{"prompt": "<1>", "do": "kill", "once": str(bench.folder / "once")}]
    done = cli("run", bench.sweep(backend_args={"faults": faults}), "--out", bench.store, "--format", "json")
    assert [row["status"] for row in json.loads(done.stdout)] == ["done"] and "process died" in done.stderr
    assert_only_our_lines(done.stderr)
