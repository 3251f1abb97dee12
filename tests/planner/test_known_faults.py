"""Samples that earlier releases made wrongly give way, once, to new ones."""

import json

import pytest

from raybench.config.settings import Settings
from raybench.engines import Identity
from raybench.engines.diffulex.backend import DiffulexBackend
from raybench.planner import generations
from raybench.planner.case import Case
from raybench.store.files import Files
from raybench.store.marker import read_marker
from raybench.store.schema import Sample
from raybench.store.writer import StoreWriter

FIRST, SECOND, TODAY = {}, {"audits": []}, {"audits": [], "fresh": False}
ON_A_GPU = {"device": "gpu", "versions": {}}
UNMERGED = {"use_lora": True, "pre_merge_lora": False}


@pytest.mark.parametrize(
    ("record", "settings", "checkpoint", "said"),
    [
        (FIRST, UNMERGED, {"lora_dropout": 0.1}, "dropout"),
        (FIRST, UNMERGED, {"lora_dropout": 0.0}, None),
        (FIRST, {"use_lora": True}, {"lora_dropout": 0.1}, None),
        (SECOND, UNMERGED, {"lora_dropout": 0.1}, None),
        (SECOND | ON_A_GPU, {}, {"dtype": "float32"}, "residual"),
        (SECOND | ON_A_GPU, {}, {"dtype": "bfloat16"}, None),
        (SECOND | ON_A_GPU | {"versions": {"vllm": "1"}}, {}, {"dtype": "float32"}, None),
        (TODAY | ON_A_GPU, {}, {"dtype": "float32"}, None),
    ],
)
def test_only_the_wrong_samples_are_generated_again(tmp_path, record, settings, checkpoint, said):
    for name in ("config.json", "adapter_config.json"):
        (tmp_path / name).write_text(json.dumps(checkpoint))
    settings = Settings(settings, model_path=str(tmp_path), lora_path=str(tmp_path))
    case, store = Case("id", None, settings, DiffulexBackend(), "behaviour", "engine", ()), tmp_path / "store"

    def key(marker, told):
        return generations.key_of(case, Identity("version", "weights"), None, marker, told.append)

    with StoreWriter(store) as writer:
        before = key(read_marker(Files(store)), [])
        sample = {"generation_key": before, "prompt_key": 1, "answer_key": 1, "permanent": False, "created_at": 0}
        made = {"run_id": writer.run_id, "device_model": "NVIDIA H100"}
        writer.samples.append(Sample(**dict.fromkeys(Sample._fields) | sample | made), 1)
        writer.put_run({"started_at": "", "sweep": "", **record})
    marker, told = read_marker(Files(store)), []

    assert key(marker, told) == key(marker, told)
    assert (key(marker, told) != before) == bool(said) == len(told) and all(said in text for text in told)
