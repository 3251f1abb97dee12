"""The stand-ins of the ordinary tests keep the same contract as the real engines."""

import json
import os
import subprocess
import sys

import pytest

from tests.kit.workbench import ROOT


@pytest.mark.parametrize(
    "backend", ["scripted", "simulated", "torch", pytest.param("diffulex", marks=pytest.mark.diffulex)]
)
def test_an_engine_keeps_the_contract(backend, tiny_models, request):
    settings = {"backend": backend, "model_path": str(tiny_models / "dream"), "max_model_len": 128, "max_tokens": 48}
    settings |= {"block_size": 8, "buffer_size": 2}
    path = [os.environ["PYTHONPATH"]]
    if backend == "diffulex":
        path += [str(ROOT / "tests/kit/cpu_harness"), str(request.getfixturevalue("diffulex_checkout"))]

    command = [sys.executable, "-m", "tests.kit.contract", json.dumps(settings)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join(path)}, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr[-3000:]
