"""Every backend, and the stand-in of the other tests, keeps the contract that the runner relies on."""

import json
import os
import subprocess
import sys

import pytest

from tests.kit import contract
from tests.kit.workbench import ROOT
from tests.serving.scripted_server import COMMAND

LENGTHS = {"max_model_len": 128, "max_tokens": 48}
WINDOW = {"block_size": 8, "buffer_size": 2}


@pytest.mark.parametrize("backend", ["scripted", "simulated", "torch"])
def test_an_engine_keeps_the_contract(backend, tiny_models):
    contract.check({"backend": backend, "model_path": str(tiny_models / "dream"), **LENGTHS, **WINDOW})


def test_a_server_keeps_the_contract(tmp_path):
    server = {"serve_cmd": [*COMMAND, "--context", "2048"], "backend_args.log_dir": str(tmp_path)}
    contract.check({"backend": "server", "model_path": "m", "max_tokens": 48, **server})


@pytest.mark.diffulex
def test_diffulex_keeps_the_contract(tiny_models, diffulex_checkout):
    settings = {"backend": "diffulex", "model_path": str(tiny_models / "dream"), **LENGTHS, **WINDOW}
    path = [os.environ["PYTHONPATH"], str(ROOT / "tests/kit/cpu_harness"), str(diffulex_checkout)]

    command = [sys.executable, "-m", "tests.kit.contract", json.dumps(settings)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join(path)}, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr[-3000:]
