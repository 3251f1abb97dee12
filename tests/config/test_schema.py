"""The starter sweep, the JSON Schema, and the sweeps that the project ships."""

import json

import jsonschema
import pytest
import yaml

import raybench
from raybench.cli import main
from raybench.config.json_schema import sweep_schema
from tests.kit.workbench import ROOT

SHIPPED = sorted(path.relative_to(ROOT) for folder in ("sweeps", "configs") for path in (ROOT / folder).glob("*.y*ml"))
CASES = {"thresholds": 135, "d2f_ablation": 12, "parallelism": 8, "block_and_buffer": 9}


@pytest.mark.parametrize("path", SHIPPED, ids=str)
def test_every_shipped_file_plans_and_fits_the_schema(path, tmp_path):
    jsonschema.validate(yaml.safe_load((ROOT / path).read_text()), sweep_schema())
    plan = raybench.plan(ROOT / path, tmp_path)
    assert len(plan) == CASES[path.stem] if path.stem in CASES else len(plan) >= 1


@pytest.mark.parametrize(
    "sweep",
    [
        {"gird": {}},
        {"engine": {"max_tokens": 3}},
        {"grid": {"accept_threshold": [1.5]}},
        {"grid": {"buffer_size": []}},
        {"include": [{"bufer_size": 1}]},
        {"resources": {"device": "tpu"}},
    ],
)
def test_the_schema_catches_mistakes(sweep):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(sweep, sweep_schema())


def test_init_writes_a_starter_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for status in (0, 2):
        with pytest.raises(SystemExit) as exit:
            main(["init"])
        assert exit.value.code == status

    schema = json.loads((tmp_path / "raybench.schema.json").read_text())
    jsonschema.validate(yaml.safe_load((tmp_path / "sweep.yaml").read_text()), schema)
    assert len(raybench.plan("sweep.yaml")) == 8
