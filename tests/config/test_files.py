"""Sweep files as people save them, and the message for each kind of mistake."""

import json
import resource
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import raybench
from raybench.cli import main
from raybench.config.classes import dump_yaml
from raybench.config.loading import parse_overrides, read_sweep
from raybench.config.yaml_reader import parse_value

pytestmark = pytest.mark.usefixtures("tasks_in_process")

HEAD = "engine:\n  backend: simulated\n  model_path: tiny\neval:\n  dataset_name: infill\n"
CLEAN = HEAD + "grid:\n  accept_threshold: [0.001, 0.9]\n  buffer_size: [2]\n"


def ids(path):
    return sorted(row["case_id"] for row in raybench.plan(path))


@pytest.fixture
def clean_ids():
    return ids(yaml.safe_load(CLEAN))


SAME = {
    "bom.yaml": CLEAN.encode("utf-8-sig"),
    "utf16.yaml": CLEAN.encode("utf-16"),
    "utf16 without a mark.yml": CLEAN.encode("utf-16-be"),
    "crlf.YAML": CLEAN.replace("\n", "\r\n\r\n").encode(),
    "números.yaml": CLEAN.replace("0.001, 0.9", "1e-3, .9").encode(),
    "quoted.yaml": CLEAN.replace("0.9", '"0.9"').replace("[2]", "['2']").encode(),
    "scalar axis.yaml": CLEAN.replace("[2]", "2.0").encode(),
    "twins.yaml": CLEAN.replace("0.001, 0.9", "0.9, 0.90, 0.001").encode(),
    "defaults spelt out.yaml": f"{CLEAN}block_size: 32\nadd_bos_token: false\nmax_nfe: null\n".encode(),
    "dotted.yaml": CLEAN.replace("accept_", "engine.decoding_thresholds.accept_").encode(),
    "merged.yaml": (
        "_shared: &shared {backend: simulated}\n" + CLEAN.replace("backend: simulated", "<<: *shared")
    ).encode(),
    "tabs.json": json.dumps(yaml.safe_load(CLEAN), indent="\t", sort_keys=True).encode(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_saved_another_way_has_the_same_cases(tmp_path, clean_ids, name):
    (tmp_path / name).write_bytes(SAME[name])
    assert ids(tmp_path / name) == clean_ids


def test_paths_are_relative_to_the_file_that_names_them_and_a_moved_project_keeps_its_ids(tmp_path, monkeypatch):
    project = tmp_path / "my prøject"
    (project / "configs/model").mkdir(parents=True)
    (project / "configs/base.yml").write_text(HEAD.replace("tiny", "model") + "  dataset_data_files: ../texts.txt\n")
    (project / "texts.txt").write_text("one text\nanother text\n")
    (project / "sweep.yaml").write_text("base: configs/base.yml\nengine: {block_size: 8}\n")
    monkeypatch.setenv("HOME", str(tmp_path))

    (row,) = raybench.plan("~/my prøject/sweep.yaml")

    assert (row["model_path"], row["n_docs"]) == (str(project / "configs/model"), 2)
    assert ids(project.rename(tmp_path / "moved") / "sweep.yaml") == [row["case_id"]]


MISTAKES = [
    ("engine:\n  model_path: m\n  bufer_size: 2\n", 3, "Did you mean 'buffer_size'"),
    (HEAD + "gird:\n  buffer_size: [1]\n", 6, "Did you mean 'grid'"),
    (HEAD + "grid:\n  acept_threshold: [0.5]\n", 7, "Did you mean 'accept_threshold'"),
    (HEAD + "  block_size: 8\n", 6, "Move it under `engine`"),
    (HEAD + "grid:\n  buffer_size: []\n", 7, "is empty"),
    (HEAD + "grid:\n  accept_threshold:\n    - 0.5\n    - 1.5\n", 9, "less than or equal to 1"),
    (HEAD + "grid:\n  accept_threshold: [0,8, 0,9]\n", 7, "decimal comma"),
    (HEAD + "grid:\n  temperature: [0,7]\n", 7, "Write 0.7"),
    (HEAD + "grid:\n  temperature: [0,05]\n", 7, "Write 0.05"),
    (HEAD + "grid:\n  max_tokens: [512, 1,024, 2,048]\n", 7, "Write 1024"),
    (HEAD + "grid:\n  max_tokens: [512, 1,536]\n", 7, "thousands separator"),
    (HEAD + "grid:\n  request_rate: [0,5, 1,5]\n", 7, "Write 0.5"),
    (HEAD + "grid:\n  rule_args.tau: [1, 1,5]\n", 7, "Write 1.5"),
    (HEAD + "exclude:\n  - {accept_threshold: [0,1]}\n", 7, "Write 0.1"),
    (HEAD + "max_tokens: 1,024\n", 6, "with no comma"),
    (HEAD + "num_prompts: 1000000000\n", 6, "the limit of this setting"),
    (HEAD + "block_size: 1000000000\n", 6, "65536"),
    (HEAD + "accept_threshold: 0,9\n", 6, "decimals with a point"),
    (HEAD + "include:\n  - {accept_threshold: 0,9}\n", 7, "decimal comma"),
    (HEAD + "grid:\n  accept_threshold: {start: 0.9, stop: 0.5, step: 0.1}\n", 7, "never gets from"),
    (HEAD + "grid:\n  accept_threshold: {start: 0, stop: 1, step: 1e-12}\n", 7, "below the limit"),
    (HEAD + "grid:\n  block_size, page_size: [[8, 8], [16]]\n", 7, "needs 2 values"),
    (HEAD + "grid:\n  block_size: [8]\n  engine.block_size: [4]\n", 8, "already an axis"),
    (HEAD + "  dataset_name: gsm8k\n", 6, "duplicate key"),
    (HEAD + "grid:\n\tbuffer_size: [1]\n", 7, "Indent with spaces"),
    (HEAD.replace("backend: ", "backend:\xa0"), 2, "no-break space"),
    ("```yaml\n" + HEAD, 1, "code fence"),
    (HEAD + "grid:\n  buffer_size:\n    - 1\n    -\n", 9, "an empty value"),
    (HEAD + "buffer_size: [1, 2]\n", 6, "list them under `grid`"),
    (HEAD + "buffer_size: true\n", 6, "must be a number"),
    (HEAD + "temperature: .nan\n", 6, "temperature is nan"),
    (HEAD + "resources: {device: tpu}\n", 6, "'gpu'"),
    (HEAD + "exclude:\n  - {buffer_size: 4}\n", 7, "removes every case"),
    (HEAD + "reference: {buffer_size: 3}\n", 6, "Add it under `include`"),
    (HEAD + "base: sweep.yaml\n", 6, "its own base"),
    (HEAD + "base: nowhere.yaml\n", 6, "does not exist"),
    (HEAD + "  task_args: {hiden_tokens: 3}\n", 6, "Did you mean 'hidden_tokens'"),
    (HEAD + "backend_args: {load: 3}\n", 6, "Did you mean 'load_s'"),
    (HEAD.replace("simulated", "simulate"), 2, "Did you mean 'simulated'"),
    (HEAD.replace("infill", "gsm8kk"), 5, "Did you mean 'gsm8k'"),
    (HEAD.replace("infill", "hellaswag"), 5, "needs log-likelihoods"),
    (HEAD.replace("simulated", "diffulex"), 5, "Use backend: torch"),
    (HEAD + "x: !!python/object/apply:os.getcwd []\n", 6, "not supported"),
    ("eval: {dataset_name: infill}\nengine: {backend: simulted}\n", 2, "unknown backend 'simulted'"),
    ("backend: SIMULATED\n", 1, "unknown backend 'SIMULATED'"),
    (HEAD + "gen_length: 128\n", 6, "that is eval.max_tokens"),
    (HEAD + "  block_length: 8\n", 6, "that is engine.block_size"),
    (HEAD + "grid:\n  steps: [64, 128]\n", 7, "rule_args.steps, with accept_rule: schedule"),
    (HEAD + "grid:\n  threshold: [0.8, 0.9]\n", 7, "If you mean the decoder's threshold"),
    ("engine:\n  threshold: 0.9\n", 2, "that is engine.accept_threshold"),
    (HEAD + f"tokenizer_path: {'x' * 300}\n", 6, "too long for a path"),
    ("eval: {dataset_name: infill}\n", 1, "model_path is missing"),
    ("", 1, "empty"),
]


@pytest.mark.parametrize(("text", "line", "fix"), MISTAKES, ids=[fix for _, _, fix in MISTAKES])
def test_a_mistake_gets_status_2_and_one_message_with_its_line_and_fix(tmp_path, capfd, text, line, fix):
    (tmp_path / "sweep.yaml").write_text(text)

    with pytest.raises(SystemExit) as exit:
        main(["run", str(tmp_path / "sweep.yaml"), "--out", str(tmp_path / "store")])

    (message,) = capfd.readouterr().err.splitlines()
    assert message.startswith(f"error: {tmp_path / 'sweep.yaml'}:{line}: ") and fix in message
    assert exit.value.code == 2 and not (tmp_path / "store").exists()


@pytest.mark.parametrize("line", ["grid: {block_size: [8]}", "reference: {block_size: 32}", "resources: {engines: 1}"])
def test_a_base_drops_nothing_in_silence(tmp_path, line):
    (tmp_path / "base.yaml").write_text(HEAD + line)
    (tmp_path / "sweep.yaml").write_text("base: base.yaml")

    with pytest.raises(raybench.ConfigError, match=r"base\.yaml:6: a base is one config"):
        raybench.load_sweep(tmp_path / "sweep.yaml")


BOMBS = {
    "aliases": "_a0: &a0 [x, x]\n" + "".join(f"_a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)),
    "nesting": "grid: " + "[" * 200_000,
    "nested aliases": "_a0: &a0 x\n" + "".join(f"_a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1500)),
    "text behind aliases": f"_a0: &a0 {'x' * 100_000}\n"
    + "".join(f"_a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 8)}]\n" for n in range(5)),
    "one setting": HEAD + "  system_instruction: " + "x" * 2**21,
    "bases": "base: 0.yaml",
    "size": "# " + "x" * 17 * 2**20,
    "grid": HEAD + "grid: {seed: {start: 0, stop: 9999}, max_tokens: {start: 1, stop: 9999}}",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOMBS)
def test_a_huge_file_is_refused_within_a_cap_on_memory_and_time(tmp_path, name):
    (tmp_path / "bomb.yaml").write_text(BOMBS[name])
    for number in range(1200 if name == "bases" else 0):
        (tmp_path / f"{number}.yaml").write_text(f"base: {number + 1}.yaml")

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    code = "import raybench, sys; raybench.load_sweep(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "bomb.yaml"], preexec_fn=cap, capture_output=True)

    assert b"ConfigError" in done.stderr and b"the limit of" in done.stderr


def test_a_python_sweep_has_the_same_limits():
    loop = []
    loop.append(loop)
    for values in (range(10**30), loop):
        with pytest.raises(raybench.ConfigError, match="the limit of"):
            raybench.load_sweep({"backend": "simulated", "grid": {"seed": values}})


@pytest.mark.parametrize(
    "axis", ["max_tokens: [1,128,256]", "seed: [0,42]", "request_rate: [4,8]", "task_args.n: [0,1]"]
)
def test_a_list_with_no_spaces_is_a_list(tmp_path, axis):
    (tmp_path / "sweep.yaml").write_text(f"{HEAD}grid:\n  {axis}")
    assert len(raybench.load_sweep(tmp_path / "sweep.yaml").axes[0].rows) == axis.count(",") + 1


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("system_instruction=after #### write", "after #### write"),
        ("eval.system_instruction=Rule: be brief", "Rule: be brief"),
        ("system_instruction=[INST] *no*", "[INST] *no*"),
        ('system_instruction="a\\nb"', "a\nb"),
        ("system_instruction=null", None),
        ("label=1.10", "1.10"),
        ("until=####", ["####"]),
        ('until=["\\n", 1.]', ["\n", "1."]),
        ("task_args.field=a #b", "a #b"),
        ("task_args.seed=3", 3),
        ("model_path=org/name@refs/pr/1", "org/name@refs/pr/1"),
    ],
)
def test_text_on_the_command_line_stays_as_typed(assignment, value):
    sweep = read_sweep({"backend": "simulated"}, parse_overrides([assignment]))
    assert sweep.common.values[assignment.partition("=")[0].removeprefix("eval.")] == value


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text().filter(lambda key: key != "<<"), inner),
    max_leaves=12,
)


@given(VALUES)
def test_what_we_write_as_yaml_reads_back_equal(value):
    assert parse_value(dump_yaml(value), "here") == value


@given(st.text("abc:-[]{},&*<? \n\t\"'#!|>0.e", max_size=40))
def test_any_text_is_read_or_refused_with_its_place(text):
    try:
        parse_value(text, "here")
    except raybench.ConfigError as error:
        assert str(error).startswith("here: ")
