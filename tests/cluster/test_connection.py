"""Starting the embedded Ray."""

import logging
import os
import re
import subprocess
import sys

import psutil
import pytest

import raybench
from raybench.cluster import connection, ray_private
from tests.kit.workbench import ROOT, wait_for


@pytest.fixture
def failing_starts(monkeypatch):
    """The first `times` starts leave a process behind and time out, as Ray's does on a busy machine."""
    real, left = ray_private.init_in, []

    def fail(times):
        def init_in(folder, **options):
            if len(left) == times:
                return real(folder, **options)
            left.append((folder, subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)", folder])))
            wait_for(lambda: folder in psutil.Process(left[-1][1].pid).cmdline())
            raise Exception("The current node timed out\nduring startup.")

        monkeypatch.setattr(ray_private, "init_in", init_in)
        return left

    return fail


def test_a_ray_that_never_starts_is_explained_once_and_leaves_nothing_behind(failing_starts, tmp_path, caplog):
    left = failing_starts(3)

    with caplog.at_level(logging.INFO), pytest.raises(raybench.RunError) as raised:
        raybench.run({"backend": "simulated", "dataset_name": "infill"}, tmp_path)

    assert "Ray did not start in 3 tries (Exception: The current node timed out during startup.)" in str(raised.value)
    assert caplog.text.count("is tried again") == 2
    assert [(os.path.exists(folder), process.wait(5)) for folder, process in left] == [(False, -9)] * 3


@pytest.mark.slow
def test_a_failed_start_is_tried_again_and_engines_are_not_niced(failing_starts):
    import ray

    left = failing_starts(1)

    with connection.embedded(1, {}):
        assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)
    assert len(left) == 1


def test_one_file_holds_every_use_of_rays_private_names():
    private = re.compile(r"\bray\._|\bfrom ray[\w.]* import _|_temp_dir=|\._actor_id")
    users = [path.name for path in (ROOT / "raybench").rglob("*.py") if private.search(path.read_text())]
    assert users == ["ray_private.py"]
