"""A server's arguments arrive as typed, and an edit to its files is noticed."""

import json
from dataclasses import replace

import pytest

import raybench
from raybench.config import secrets
from raybench.config.loading import parse_overrides, read_sweep
from raybench.engines import Identity
from raybench.engines.server import launch
from raybench.planner import generations
from raybench.planner.planner import Planner
from raybench.store.files import Files
from raybench.store.marker import Marker
from raybench.tasks.pool import TaskPool
from tests.serving.scripted_server import COMMAND, running, seen_by
from tests.tasks import folder

pytestmark = pytest.mark.usefixtures("in_process", "tasks_in_process")

HEAD = "backend: server\nmodel_path: m\ndataset_name: sums\ninclude_path: tasks\n"
SPELLINGS = ["on", "off", "no", "1234e56", "0123456", "1.10", "9.0", "1_000", "+5", ".5", "7", "0.85"]


def cases(bench, text, *assignments):
    (bench.folder / "sweep.yaml").write_text(HEAD + text)
    planner = Planner(read_sweep(bench.folder / "sweep.yaml", parse_overrides(assignments)), TaskPool())
    return planner.add_grid(), planner


def given(case):
    command, environment = launch._invocation(case.settings, 1)
    return command[1:-2], environment.get("X")


@pytest.mark.parametrize("typed", SPELLINGS)
def test_a_value_arrives_as_typed_wherever_it_is_written(bench, typed):
    expected = (["-a", typed, "--b", typed], typed)
    plain = f"serve_cmd: [s, -a, &v {typed}]\n"
    for text, *flags in [
        (plain + f"serve_args: {{--b: {typed}}}\nenvs: {{X: *v}}",),
        (plain + f"grid:\n  serve_args.--b: [{typed}]\n  envs.X:\n  - {typed}",),
        (plain + f"grid:\n  serve_args.--b, envs.X: [[{typed}, {typed}]]",),
        (plain + f"include:\n- {{serve_args.--b: [{typed}], envs.X: {typed}}}",),
        ("", f"serve_cmd=[s, -a, {typed}]", f"serve_args.--b={typed}", f"envs.X={typed}"),
    ]:
        (case,), planner = cases(bench, text, *flags)
        assert given(case) == expected
        stored = json.loads(json.dumps(planner.sweep.to_dict()))
        assert given(*Planner(raybench.load_sweep(stored), TaskPool()).add_grid()) == expected


def test_true_and_false_switch_a_flag_and_a_mapping_is_json(bench):
    text = "serve_cmd: [s, --gone, 1, 2, --sizes, 1, 2, 4]\n"
    text += "serve_args: {--gone: false, --alone: True, --sizes: [8], --json: {a: off, b: 0.5, c: true, d: 007}}"
    (case,), _ = cases(bench, text)
    assert given(case)[0] == ["--sizes", "8", "--alone", "--json", '{"a": "off", "b": 0.5, "c": true, "d": "007"}']


@pytest.mark.parametrize("line", ["serve_cmd: [s, --gpus, 0,1]", "serve_cmd: [s]\nenvs: {DEVICES: 0,1}"])
def test_a_comma_that_would_cut_a_value_is_refused(bench, line):
    with pytest.raises(raybench.ConfigError, match=r"sweep.yaml:\d: .*[Qq]uote"):
        cases(bench, line)


@pytest.mark.parametrize(
    "text",
    [
        "grid: {envs.X_KEY: [by-name, by-date]}",
        "include: [{envs.X_KEY: by-name}, {envs.X_KEY: by-date}]",
        "grid: {serve_args.--sort-key: [by-name, by-date]}\nreference: {serve_args.--sort-key: by-date}",
    ],
)
def test_swept_values_that_look_secret_stay_apart_and_masked(bench, text):
    (first, second), planner = cases(bench, "serve_cmd: [s]\n" + text)

    assert first.behaviour != second.behaviour and first.engine_key != second.engine_key
    assert "by-name" in str(launch._invocation(first.settings, 1))
    assert "by-name" not in json.dumps([first.settings, planner.sweep.to_dict(), list(planner.notices)])
    assert second.is_reference == ("reference" in text)


def test_a_switch_is_no_secret_whatever_its_name():
    assert secrets.seal({"FUSE_PASS": 1, "AUTH": "off", "PASS": 1234}) == {"FUSE_PASS": 1, "AUTH": "off", "PASS": "***"}


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ("--tp 4 --dp 4", 16),
        ("--tp 4 --dp 4 --enable-dp-attention", 4),
        ("--tp 4 --attn-dp-size 4", 4),
        ("--tp-size 16 --nnodes 2", 8),
        ("-tp 2 -dp 8 --data-parallel-size-local 2", 4),
        ("--tensor-parallel-size=2 -pp 2", 4),
    ],
)
def test_a_server_holds_the_devices_that_it_uses(bench, flags, devices):
    (case,), _ = cases(bench, f"serve_cmd: {json.dumps(['s', *flags.split()])}")
    assert case.backend.devices(case.settings) == devices


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("apply_chat_template: true\nenable_thinking: false", "takes no arguments for the chat template"),
        ("apply_chat_template: true\ngrid: {model_path: [model]}", "has no chat template"),
        ("serve_args: {--use-lora: true}", "Add --pre-merge-lora"),
    ],
)
def test_what_diffulexs_server_would_get_wrong_in_silence_is_refused(bench, text, message):
    with pytest.raises(raybench.ConfigError, match=message):
        cases(bench, "serve_cmd: [python, -m, diffulex.server]\n" + text)


def test_diffulexs_server_gets_a_port_for_its_ranks_and_a_kernel_that_compiles(bench):
    config = {"num_attention_heads": 28, "num_key_value_heads": 4, "dtype": "float32"}
    (bench.folder / "model/config.json").write_text(json.dumps(config))
    (case,), _ = cases(
        bench, "serve_cmd: [python, -m, diffulex.server, --master-port, 2333]", f"model_path={bench.model()}"
    )

    command, environment = launch._invocation(case.settings, 1)

    assert "--master-port" in command and "2333" not in command and command[-2:] == ["--attn-impl", "triton"]
    assert environment["DIFFULEX_REFERENCE_RMSNORM"] == "1"


def test_a_command_that_grows_past_its_limit_is_refused(bench):
    text = f"serve_cmd: [s, {'$X' * 50_000}]\nenvs: {{X: {'x' * 50_000}}}"
    with pytest.raises(raybench.ConfigError, match="over the limit"):
        cases(bench, text)


@pytest.mark.parametrize(
    ("text", "file", "matters"),
    [
        ("serve_cmd: [s, --chat-template, given/t.jinja]", "t.jinja", True),
        ("serve_cmd: [s, --dllm-algorithm-config=GIVEN/c.yaml]", "c.yaml", True),
        ("serve_cmd: [s]\nserve_args: {--config: given/c.yaml}", "c.yaml", True),
        ("serve_cmd: [s, --lora-modules, mine=GIVEN]", "adapter_config.json", True),
        ("serve_cmd: [s]\nserve_args: {--speculative-config: {model: GIVEN}}", "weights.pth", True),
        ("serve_cmd: [s]\nenvs: {PLUGIN: GIVEN/p.py}", "p.py", True),
        ("serve_cmd: [s, --log-file, given/out.txt]", "out.txt", False),
        ("serve_cmd: [s, --download-dir, GIVEN]", "config.json", False),
    ],
)
def test_an_edit_to_a_file_that_a_server_is_given_changes_the_key(bench, text, file, matters):
    (bench.folder / "given").mkdir()
    remembered = Marker(Files(bench.store), {})

    def key_with(content):
        path = bench.folder / "given" / file
        path.write_text(content)
        (case,), _ = cases(bench, text.replace("GIVEN", str(path.parent)))
        identity = Identity("v", "w")
        return generations.key_of(case, identity, None, remembered), generations.key_of(
            replace(case, files_key=None), identity, None, Marker(Files(bench.store), {})
        )

    (first, of_old_stores), (edited, _), (restored, _) = map(key_with, ["one", "two", "one"])

    assert first == of_old_stores == restored and (edited != first) == matters


@pytest.mark.slow
def test_a_run_generates_again_only_after_such_an_edit(bench):
    folder.task(bench)
    engine = {"backend": "server", "backend_args": {"log_dir": "logs"}, "serve_cmd": [*COMMAND, "--with", "t.jinja"]}
    generated = []
    for text in ("one", "one", "two"):
        (bench.folder / "t.jinja").write_text(text)
        folder.run(bench, engine, dataset_limit=2, max_tokens=2)
        generated.append(bench.stored_samples())
    assert generated == [2, 2, 4]


def test_template_arguments_and_reasoning_make_a_server_answer_again(bench):
    folder.task(bench)
    with running() as url:
        engine = {"backend": "server", "backend_args": {}, "base_url": url}
        for more in ({}, {"score_metric": "exact_match"}, {"enable_thinking": False}, {"think_end_token": "</think>"}):
            folder.run(bench, engine, dataset_limit=1, max_tokens=2, apply_chat_template=True, **more)
        bodies = [request["body"] for request in seen_by(url)["requests"]]

    assert [("stop" in body, "chat_template_kwargs" in body) for body in bodies] == [
        (True, False),
        (True, True),
        (False, False),
    ]
