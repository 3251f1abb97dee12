"""What makes a run generate a server's samples again, and what does not."""

import json
import logging
import sys

import pytest

import raybench
from raybench.config import secrets
from raybench.engines import model_files
from raybench.engines.server import files
from raybench.engines.server.backend import ServerBackend
from tests.analysis.stores import invoke
from tests.serving.scripted_server import COMMAND
from tests.tasks import folder

pytestmark = pytest.mark.usefixtures("in_process", "tasks_in_process")


@pytest.fixture
def generated(bench, caplog):
    """Runs a sweep of two documents, and says how many samples that made."""
    folder.task(bench)
    caplog.set_level(logging.INFO)

    def run(timing=False, **engine):
        engine = {"backend": "server", "backend_args": {"log_dir": "logs"}, "serve_cmd": COMMAND} | engine
        (row,) = folder.run(bench, engine, dataset_limit=2, max_tokens=2, timing=timing, timing_rounds=1)
        assert row["status"] == "done", row["error"]
        return raybench.open_results(bench.store).runs()[-1]["samples_generated"]

    return run


@pytest.fixture
def install(bench):
    """Puts a package with the script `vllm` in a folder, as pip does. Gives the settings that start it."""
    site = bench.folder / "site"

    def install(version, source=""):
        for name in ("vllm", "vllm.dist-info", "bin"):
            (site / name).mkdir(parents=True, exist_ok=True)
        (site / "vllm.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        main = f"import runpy\ndef main():\n    runpy.run_path({COMMAND[1]!r}, run_name='__main__')\n"
        (site / "vllm/__init__.py").write_text(main + source)
        (site / "bin/vllm").write_text(f"#!{sys.executable}\nimport sys\nfrom vllm import main\nsys.exit(main())\n")
        (site / "bin/vllm").chmod(0o755)
        return {"serve_cmd": ["vllm", "serve"], "envs": {"PATH": str(site / "bin"), "PYTHONPATH": str(site)}}

    return install


def test_an_upgrade_of_the_server_is_noticed_and_notes_are_not(bench, generated, install, caplog, capsys):
    assert generated(**install("1.0")) == 2
    (bench.folder / "model/notes.txt").write_text("the good one")
    assert generated(**install("1.0")) == 0 and "has changed" not in caplog.text
    assert generated(**install("1.1")) == 2 and "a server's program" in caplog.text
    assert generated(**install("1.1", "# another commit")) == 2
    assert generated(**install("1.0")) == 0
    install("2.0")
    assert "2 reused" in invoke(capsys, "rescore", bench.store).words


@pytest.fixture
def as_f8ae3de(monkeypatch):
    """Until it is undone, every file of a folder counts, no program does, and no mask has a digest."""
    with monkeypatch.context() as patch:
        every_file = files.fingerprint
        patch.setattr(model_files, "that_count", list)
        patch.setattr(files, "fingerprint", lambda settings, choose=list: every_file(settings, list))
        patch.setattr(ServerBackend, "program", lambda *_: None)
        patch.setattr(secrets, "_with_digest", lambda blank, parts: blank)
        patch.setattr(secrets, "is_secret", lambda name: name.endswith("-token"))
        yield patch


@pytest.mark.parametrize("timing", [False, True])
def test_an_earlier_store_keeps_its_samples_until_something_changes(bench, generated, install, as_f8ae3de, timing):
    def run(end="</think>", key="Zq81-one"):
        return generated(timing, serve_args={"--end-token": end, "--apiKey": key}, **install("1.0"))

    (bench.folder / "model/trainer_state.json").write_text("{}")
    assert run() == 2 and "Zq81-one" in str(bench.cases())
    as_f8ae3de.undo()

    assert run() == 0
    (bench.folder / "model/notes.txt").write_text("the good one")
    assert [run(key="Zq81-two"), run(end="</reason>"), run()] == [0, 2, 0]


def test_an_upgrade_since_an_earlier_release_ran_is_noticed(bench, generated, install, as_f8ae3de):
    assert generated(**install("1.0")) == 2
    (path,) = (bench.store / "runs").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"versions": {"vllm": "1.0"}}))
    as_f8ae3de.undo()

    assert [generated(**install("1.1")), generated(**install("1.1"))] == [2, 0]
