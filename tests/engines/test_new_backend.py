"""A backend brings its own settings, and the core names none of them."""

import json
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import raybench
from raybench.config import fields
from raybench.engines import registry
from raybench.errors import ConfigError

PACKAGE = Path(raybench.__file__).parent


@pytest.fixture
def echo(monkeypatch):
    """The manual's example as one module, and one line in the registry."""
    (code,) = re.findall(r"```python\n(.*?)```", (PACKAGE.parent / "docs/backends.md").read_text(), re.DOTALL)
    module = ModuleType("echo_backend")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(code, vars(module))
    monkeypatch.setitem(registry._BUILT_IN, "echo", "echo_backend:EchoBackend")
    yield {"backend": "echo", "model_path": "none", "backend_args": {}}
    registry.backend_type.cache_clear()


@pytest.mark.usefixtures("in_process")
def test_a_new_backends_setting_is_swept_stored_and_reused(bench, echo):
    def run(suffixes):
        sweep = bench.sweep(engine=echo, eval={"dataset_limit": 2}, grid={"backend_args.suffix": suffixes})
        return raybench.run(sweep, bench.store)

    run(["one"])
    results = run(["one", "two"])

    rows = results.cases().to_pylist()
    assert [(row["backend_args.suffix"], row["status"]) for row in rows] == [("one", "done"), ("two", "done")]
    assert [json.loads(row["config"])["backend_args.suffix"] for row in rows] == ["one", "two"]
    assert sorted(text[-3:] for text in results.samples(columns=["raw_text"])["raw_text"].to_pylist()) == [
        "one",
        "one",
        "two",
        "two",
    ]
    assert [record["samples_generated"] for record in results.runs()] == [2]


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ({"backend_args": {"sufix": "x"}}, "Did you mean 'suffix'"),
        ({"backend_args": {"suffix": 1}}, "backend_args.suffix is 1"),
        ({"base_url": "http://127.0.0.1:1/v1"}, "cannot honour base_url"),
    ],
)
def test_a_new_backends_settings_are_checked(bench, echo, written, complaint):
    with pytest.raises(ConfigError, match=complaint):
        raybench.plan(bench.sweep(engine=echo | written), bench.store)


def test_the_core_names_no_setting_of_a_server():
    """The import check cannot see names that are strings."""
    setting = re.compile(rf"""["']({"|".join(fields.SERVING)})["'.]""")
    packages = ("planner", "runner", "scheduling", "cluster", "searcher", "store")
    files = [file for package in packages for file in (PACKAGE / package).rglob("*.py")]

    assert files and [file.name for file in files if setting.search(file.read_text())] == []
