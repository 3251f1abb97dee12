"""The manual's examples work. `sh` blocks are run; `console` and `bash` blocks need more, and are only parsed."""

import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import typer
import yaml

import raybench
from raybench.cli import app
from tests.analysis.stores import invoke
from tests.kit.workbench import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DESIGN = sorted((ROOT / "docs/design").glob("*.md"))
SOURCES = (ROOT, ROOT / "raybench")
COMMAND = typer.main.get_command(app)
WITH_LONG_EXAMPLES = ("baselines", "results", "rules", "search", "store")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page, *languages):
    lines = (line for text in blocks(page, *languages) for line in text.replace("\\\n", " ").splitlines())
    words = (shlex.split(line, comments=True) for line in lines if re.match(r"(\.venv/bin/)?raybench ", line))
    return [each[1:] for each in words]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("sweeps", "configs", "raybench/tasks/builtin"):
        shutil.copytree(ROOT / name, folder / name)
    return folder


@pytest.mark.parametrize("page", [*PAGES, *DESIGN], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_parse(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
    for name, *arguments in commands(page, "sh", "console", "bash"):
        COMMAND.commands[name].make_context(name, arguments)


def code_of(text):
    """What a page has in code blocks and between backticks."""
    return "\n".join(block or span for block, span in re.findall(r"^```(.*?)^```|`([^`]+)`", text, re.M | re.S))


def names_in(text):
    """The whole names in a page's code. `eval.seed` names `seed`, but neither `fewshot_seed` nor prose does."""
    return set(re.findall(r"[\w-]+", code_of(text)))


def flags_of(command):
    return {flag for item in command.params for flag in (*item.opts, *item.secondary_opts) if flag.startswith("--")}


def test_only_a_whole_name_in_code_counts_as_documented():
    text = "A seed, `fewshot_seed`, `eval.label` and\n```sh\nx --no-wait\n```\n"
    assert names_in(text) == {"fewshot_seed", "eval", "label", "sh", "x", "--no-wait"}


@pytest.mark.parametrize("name", COMMAND.commands)
def test_each_flag_is_on_a_page_that_shows_its_command(name):
    texts = [text for text in map(Path.read_text, PAGES[1:]) if re.search(rf"raybench {name}\b", code_of(text))]
    assert texts and flags_of(COMMAND.commands[name]) - set().union(*map(names_in, texts)) == set()


@pytest.mark.parametrize("page", ["commands.md", "results.md", "search.md", "store.md"])
def test_the_pages_on_commands_name_no_flag_that_is_gone(page):
    named = {name for name in names_in((ROOT / "docs" / page).read_text()) if name.startswith("--")}
    assert named - {"--log_samples"} <= set().union(*map(flags_of, COMMAND.commands.values()))


def test_the_manual_has_every_page_setting_and_column():
    from raybench.config import fields, schema
    from raybench.store import samples
    from raybench.store.columns import CASE_COLUMNS

    named = set().union(*(names_in(page.read_text()) for page in PAGES[1:]))
    assert {*fields.OWN, *schema.Resources.__annotations__} - named == set()
    assert {*CASE_COLUMNS, *samples.COLUMNS} - names_in((ROOT / "docs/store.md").read_text()) == set()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_files_that_the_manual_names_exist():
    named = {path for page in PAGES for path in re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text())}
    assert [path for path in named if not any(folder.joinpath(path).exists() for folder in SOURCES)] == []


def test_a_sample_goes_through_the_files_that_the_manual_lists(bench, in_process):
    steps = re.findall(r"^\d+\. `([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    sweep, called = bench.sweep(eval={"dataset_limit": 1}, resources={"engines": 1, "scorers": 1}), set()

    def note(frame, event, argument):
        called.add(frame.f_code.co_filename)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        raybench.run(sweep, bench.store)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)

    # Here the engines are on threads, whose pool stands in for Ray's.
    assert [step for step in steps if str(ROOT / "raybench" / step) not in called] == ["cluster/ray_pool.py"]


def test_the_help_has_each_command_under_a_heading_with_its_whole_description(capsys):
    text = invoke(capsys, "--help").out
    listed = dict(re.findall(r"^  (\w+)  +(.*(?:\n   +.*)*)", text, re.MULTILINE))
    assert {name: " ".join(words.split()) for name, words in listed.items()} == {
        name: command.help for name, command in COMMAND.commands.items()
    }
    assert re.search(r"^Run a sweep:\n  init ", text, re.MULTILINE)


def test_the_public_names_are_the_promised_ones():
    from raybench import config, engines, tasks

    assert {module.__name__: " ".join(module.__all__) for module in (raybench, config, engines, tasks)} == {
        "raybench": "Block Choice ConfigError Plan RaybenchError Results RunError Sweep "
        "compare load_sweep open_results plan run search time",
        "raybench.config": "BenchmarkConfig EngineConfig EvalConfig decode_model_arg_value encode_model_arg_value",
        "raybench.engines": "Answer Backend Engine Identity Options Request Seat SettingError Stats",
        "raybench.tasks": "MixedDataset",
    }
    assert all(getattr(raybench, name) for name in raybench.__all__)


@pytest.fixture(scope="module")
def after_the_demo(checkout):
    done = cli("run", "sweeps/quickstart.yaml", "--out", "results/quickstart", "--set", "dataset_limit=8", cwd=checkout)
    assert done.returncode == 0, done.stderr
    for name in ("before", "after"):
        shutil.copytree(checkout / "results/quickstart", checkout / "results" / name)
    return checkout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.full] if page.stem in WITH_LONG_EXAMPLES else [])
        for page in PAGES
        if blocks(page, "sh", "python", "yaml")
    ],
)
def test_the_examples_run(page, after_the_demo):
    for text in blocks(page, "yaml"):
        if {"engine", "base"} & yaml.safe_load(text).keys():
            named = re.match(r"# (\w+\.yaml)\n", text)
            sweep = after_the_demo / (named[1] if named else "sweeps/example.yaml")
            sweep.write_text(text)
            assert len(raybench.plan(sweep)) >= 1
    for name, *arguments in commands(page, "sh"):
        fewer = ["--set", "dataset_limit=8"] if name in ("run", "search") else []
        done = cli(name, *fewer, *arguments, cwd=after_the_demo)
        assert done.returncode == 0, (name, arguments, done.stderr)
    for text in blocks(page, "latex") if shutil.which("pdflatex") else ():
        (after_the_demo / "paper.tex").write_text(text)
        done = subprocess.run(
            ["pdflatex", "-interaction=nonstopmode", "paper"], cwd=after_the_demo, capture_output=True
        )
        assert done.returncode == 0 and (after_the_demo / "paper.pdf").exists(), done.stdout
    for code in blocks(page, "python"):
        done = subprocess.run([sys.executable, "-c", code], cwd=after_the_demo, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
