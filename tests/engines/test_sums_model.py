"""The model that ships with raybench, and the script that trains it."""

import json
import random
import re
import subprocess
import sys

import pytest

from raybench.engines import weights
from raybench.tasks.sums import problem
from tests.engines.torch_kit import Driver
from tests.kit.workbench import ROOT

SETTINGS = {"model_name": "llada", "decoding_strategy": "multi_bd", "buffer_size": 1, "max_nfe": 200}


def test_haste_costs_accuracy_and_saves_forwards():
    luck = random.Random(1)
    problems = [problem(luck) for _ in range(12)]
    driver = Driver("raybench/sums", **SETTINGS)

    def right_and_nfe(**case):
        answers = driver.together([(f"Question: {each['question']}\nAnswer:", case) for each in problems])
        pairs = zip(answers, problems, strict=True)
        return sum(a.text.endswith(p["answer"].partition("\n")[2]) for a, p in pairs), sum(a.nfe for a in answers)

    careful, hasty = right_and_nfe(block_size=8, accept_threshold=0.99), right_and_nfe(accept_threshold=0.3)

    assert careful[0] >= 11 and hasty[0] <= 3
    assert careful[1] > 4 * hasty[1]


@pytest.mark.full
@pytest.mark.slow
def test_the_script_for_the_canvas_learns_and_writes_a_model_like_the_shipped_one(tmp_path):
    command = [sys.executable, ROOT / "examples/train_sums_full.py", tmp_path, "--steps", "15"]

    first, last = map(float, re.findall(r"loss (.+)", subprocess.check_output(command, text=True)))

    assert last < first
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shipped = weights.locate("raybench/sums-full") / name
        assert json.loads((tmp_path / name).read_text()) == json.loads(shipped.read_text())


@pytest.mark.full
@pytest.mark.slow
def test_the_training_script_learns_and_writes_a_model_like_the_shipped_one(tmp_path):
    command = [sys.executable, ROOT / "examples/train_sums.py", tmp_path, "--steps", "25"]

    first, last = map(float, re.findall(r"loss (.+)", subprocess.check_output(command, text=True)))

    assert last < first - 0.3
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shipped = weights.locate("raybench/sums") / name
        assert json.loads((tmp_path / name).read_text()) == json.loads(shipped.read_text())
    assert Driver(tmp_path, **SETTINGS).one("Question:").output_tokens is not None
