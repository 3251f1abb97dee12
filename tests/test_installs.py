"""A stranger's install: a new environment outside the checkout, with the oldest and the newest of what we support."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.kit.workbench import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NEEDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
# Nothing may lead back to the checkout.
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git would hold, as they are now."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--quiet", "-m", "all", cwd=folder
    )
    return folder


def use(home, *overrides):
    raybench = home / "env/bin/raybench"
    assert run(raybench, "--version").startswith("raybench 0.")
    run(raybench, "init", cwd=home)
    assert len(json.loads(run(raybench, "plan", "sweep.yaml", "--format", "json", cwd=home))) == 8
    shutil.copy(ROOT / "sweeps/quickstart.yaml", home)
    flags = ["--out", "store", "--format", "json", "--set", "dataset_limit=4", *overrides]
    cases = json.loads(run(raybench, "run", "quickstart.yaml", *flags, cwd=home))
    assert len(cases) >= 12 and all(case["status"] == "done" for case in cases)
    # The hastiest cases may get all four wrong, and made-up answers nearly always do.
    assert all(case["score"] >= 0.5 or case["simulated"] for case in cases if case["accept_threshold"] >= 0.9)
    run(raybench, "report", "store", "--out", "report.html", cwd=home)
    where = Path(run(home / "env/bin/python", "-c", "import raybench; print(raybench.__file__)", cwd=home).strip())
    assert where.is_relative_to(home) and where.with_name("py.typed").exists()


@pytest.mark.full
def test_a_wheel_installs_with_its_dependencies_and_keeps_the_torch_that_is_there(repository, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, repository)
    run(sys.executable, "-m", "venv", tmp_path / "env")
    pip = [tmp_path / "env/bin/pip", "install", "--no-compile"]
    run(*pip, "--constraint", ROOT / "requirements.lock", "torch", "transformers")

    log = run(*pip, next(tmp_path.glob("*.whl")))

    installed = log.rpartition("Successfully installed")[2].split()
    assert not [name for name in installed if name.startswith(("torch-", "transformers-"))]
    use(tmp_path)


def borrowing_environment(folder, needs):
    """Behind its own packages it sees `needs` and their dependencies from this one, so torch is not installed again."""
    run(sys.executable, "-m", "venv", folder)
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    waiting, seen = list(map(Requirement, needs)), set()
    while waiting:
        need = waiting.pop()
        if (need.name, *need.extras) in seen:
            continue
        seen.add((need.name, *need.extras))
        package = metadata.distribution(need.name)
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (borrowed / name).exists():
                (borrowed / name).symlink_to(package.locate_file(name))
        for other in map(Requirement, package.requires or ()):
            if not other.marker or any(other.marker.evaluate({"extra": extra}) for extra in ("", *need.extras)):
                waiting.append(other)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(str(borrowed))


@pytest.mark.full
def test_the_lowest_versions_that_we_allow_run_a_sweep(repository, tmp_path):
    # An old transformers imports the dependencies of a new one if it finds them, and fails on them.
    borrowing_environment(tmp_path / "env", [need for need in NEEDS if not need.startswith("transformers")])
    lowest = dict(match.groups() for need in NEEDS if (match := re.match(r"([\w-]+)[>=]=([\d.]+)", need)))
    pip = [tmp_path / "env/bin/pip", "install", "--no-compile"]

    run(*pip, "--only-binary", ",".join(lowest), *(f"{name}=={version}" for name, version in lowest.items()))
    run(*pip, "--ignore-installed", "--no-deps", repository)

    code = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
    found = run(tmp_path / "env/bin/python", "-c", code, *lowest).split()
    assert len(lowest) >= 15 and list(map(Version, found)) == list(map(Version, lowest.values()))
    use(tmp_path)
    raybench = tmp_path / "env/bin/raybench"
    mistake = subprocess.run([raybench, "run"], env=CLEAN, capture_output=True, text=True)
    assert mistake.returncode == 2 and "Missing argument" in mistake.stderr
    run(raybench, "search", "quickstart.yaml", "--out", "store", "--set", "dataset_limit=4", cwd=tmp_path)
    run(raybench, "export", "store", "--format", "csv", "--out", "cases.csv", cwd=tmp_path)


def test_a_git_url_installs(repository, tmp_path):
    borrowing_environment(tmp_path / "env", NEEDS)

    run(tmp_path / "env/bin/pip", "install", "--ignore-installed", "--no-deps", f"git+{repository.as_uri()}")

    use(tmp_path)


@pytest.mark.full
def test_the_newest_python_runs_a_sweep(repository, tmp_path):
    if not os.environ.get("RAYBENCH_NEWEST_PYTHON"):
        pytest.skip("set RAYBENCH_NEWEST_PYTHON to the path of a Python 3.13")
    run(os.environ["RAYBENCH_NEWEST_PYTHON"], "-m", "venv", tmp_path / "env")
    assert run(tmp_path / "env/bin/python", "--version").startswith("Python 3.13.")
    pip = [tmp_path / "env/bin/pip", "install", "--no-compile"]
    # All but torch, whose default build is gigabytes. So this covers the driver, Ray, lm-eval and the store.
    run(*pip, *(need for need in NEEDS if not need.startswith("torch")), "pytest", "pytest-timeout", "hypothesis")
    run(*pip, "--no-deps", repository)

    use(tmp_path, "--set", "backend=simulated")
    chosen = "number_of_actors and 2 or group or repeats"
    run(tmp_path / "env/bin/pytest", "tests/runner/test_scores.py", "-k", chosen, cwd=repository)
