import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.torch_kit import FAMILIES, outcomes, random_work, tiny

HERE = Path(__file__).parent
CASES = int(os.environ.get("RAYBENCH_FUZZ_CASES", "10"))
"""For each family, strategy and block size."""


@pytest.mark.diffulex
def test_random_cases_get_diffulexs_tokens_nfe_and_finish_reason(tiny_models, diffulex_checkout, tmp_path):
    engines = [
        {"model_name": family, "decoding_strategy": strategy, "block_size": block}
        for family in FAMILIES
        for strategy in ("d2f", "multi_bd")
        for block in (4, 16)
        if (family, strategy) != ("fast_dllm_v2", "d2f")
    ]
    jobs = [
        (str(tiny_models / engine["model_name"]), engine, random_work(seed, CASES, [engine["block_size"]]))
        for seed, engine in enumerate(engines)
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    path = os.pathsep.join([str(HERE.parent / "kit" / "cpu_harness"), str(diffulex_checkout)])
    command = [sys.executable, HERE / "torch_oracle.py", "jobs.json", "answers.json"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}, check=True)
    expected = json.loads((tmp_path / "answers.json").read_text())

    wrong = []
    for (_, engine, work), theirs in zip(jobs, expected, strict=True):
        driver = tiny(tiny_models, engine["model_name"])
        ours = outcomes(driver.together([(prompt, engine | case) for prompt, case in work]))
        wrong += [(engine, *row) for row in zip(work, ours, theirs, strict=True) if list(row[1]) != row[2]]
    assert wrong == []
    assert len({reason for answers in expected for _, _, reason in answers}) == 5
