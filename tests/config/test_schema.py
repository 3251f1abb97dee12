"""The starter sweep, the JSON Schema, and the sweeps that the project ships."""

import json

import jsonschema
import pytest
import yaml

import raybench
from raybench.cli import main
from raybench.config import fields
from raybench.config.json_schema import sweep_schema
from raybench.config.settings import Settings
from tests.kit.workbench import ROOT

pytestmark = pytest.mark.usefixtures("tasks_in_process")

VALIDATOR = jsonschema.Draft202012Validator(sweep_schema())
SHIPPED = sorted(path.relative_to(ROOT) for folder in ("sweeps", "configs") for path in (ROOT / folder).glob("*.y*ml"))
CASES = {"thresholds": 135, "d2f_ablation": 12, "parallelism": 8, "block_and_buffer": 9}


@pytest.mark.parametrize("path", SHIPPED, ids=str)
def test_every_shipped_file_plans_and_fits_the_schema(path, tmp_path):
    VALIDATOR.validate(yaml.safe_load((ROOT / path).read_text()))
    plan = raybench.plan(raybench.load_sweep(ROOT / path, {"dataset_limit": 8}), tmp_path)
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
        VALIDATOR.validate(sweep)


# Weights in bytes, bytes of KV cache for a token, and the vocabulary.
MODELS = {
    "dream": (15.2e9, 28 * 4 * 128 * 4, 152_064),
    "fast_dllm_v2": (15.2e9, 28 * 4 * 128 * 4, 152_064),
    "llada": (16.0e9, 32 * 32 * 128 * 4, 126_464),
    "llada2_mini": (32.5e9, 20 * 4 * 128 * 4, 157_184),
    "sdar": (4.1e9, 28 * 8 * 128 * 4, 151_936),
}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_every_config_fits_a_40_gb_card(path):
    settings = Settings(raybench.load_sweep(path).common.values)
    weights, per_token, vocabulary = MODELS[settings["model_name"]]
    share, requests = 40e9 * settings["gpu_memory_utilization"], settings["max_num_reqs"]
    if settings["backend"] == "torch":  # whose cache is half of what the weights leave
        assert (share - weights) / 2 >= 8 * settings["max_model_len"] * per_token, "the canvases of a few cases"
        return
    rows = max(requests * settings["block_size"] * settings["buffer_size"], settings["max_num_batched_tokens"])

    assert weights + 1e9 + requests * settings["max_model_len"] * per_token <= share, "with CUDA's own context"
    assert share + 3 * rows * vocabulary * 2 <= 40e9, "three copies of the logits, which come after the cache"


def test_a_setting_reads_the_same_by_index_and_by_get():
    settings = Settings(block_size=8)
    assert all(settings.get(name) == settings[name] for name in fields.DEFAULTS)
    assert (settings.get("task_args.seed"), settings.get("max_tokens", 7), settings.get("block_size", 7)) == (
        None,
        7,
        8,
    )


def test_init_writes_a_starter_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for status in (0, 2):
        with pytest.raises(SystemExit) as exit:
            main(["init"])
        assert exit.value.code == status

    schema = json.loads((tmp_path / "raybench.schema.json").read_text())
    jsonschema.validate(yaml.safe_load((tmp_path / "sweep.yaml").read_text()), schema)
    assert len(raybench.plan("sweep.yaml")) == 8
