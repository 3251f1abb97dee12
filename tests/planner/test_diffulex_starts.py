"""What is decided about a Diffulex engine's start without Diffulex: its kernel, and its memory."""

import json

import pytest

import raybench
from raybench.engines.diffulex.backend import DiffulexBackend
from raybench.engines.protocol import Identity
from raybench.engines.torch.backend import TorchBackend

pytestmark = pytest.mark.usefixtures("in_process")

TASK = {"dataset_name": "sums", "dataset_limit": 1}
DREAM = {"num_attention_heads": 28, "num_key_value_heads": 4}


@pytest.mark.parametrize("config", [DREAM, {"n_heads": 12, "n_kv_heads": 2}], ids=["dream", "llada's names"])
def test_a_kernel_that_cannot_compile_is_refused_if_named_and_else_replaced(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    sweep = TASK | {"model_path": str(tmp_path)}

    with pytest.raises(raybench.ConfigError, match=r"does not compile for \d+ query heads.*set it to triton"):
        raybench.plan(sweep | {"attn_impl": "triton_grouped"})
    assert any("engines use attn_impl: triton" in notice for notice in raybench.plan(sweep).notices)


def test_a_config_in_the_hubs_cache_is_enough_to_refuse_it(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--dream", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").write_text(json.dumps(DREAM))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    with pytest.raises(raybench.ConfigError, match="28 query heads on 4 key heads"):
        raybench.plan(TASK | {"model_path": f"some/dream@{commit}", "attn_impl": "triton_grouped"})


def test_llada2s_threshold_is_not_said_to_be_rounded(tmp_path):
    sweep = TASK | {"model_path": str(tmp_path), "accept_threshold": 0.999, "decoding_strategy": "multi_bd"}

    told = [str(raybench.plan(sweep | {"model_name": name}).notices) for name in ("llada", "llada2_mini")]

    assert ["0.999 acts as 1" in notices for notices in told] == [True, False]


def warm_up():
    raise RuntimeError("CUDA out of memory")


def load_model():
    raise RuntimeError("CUDA out of memory")


@pytest.mark.parametrize(
    ("backend", "stage", "given", "name", "tried"),
    [
        (DiffulexBackend, warm_up, {}, "gpu_memory_utilization", [0.9, 0.72, 0.58, 0.46]),
        (DiffulexBackend, warm_up, {"num_pages": 256}, "num_pages", [256, 128, 64]),
        (DiffulexBackend, load_model, {}, "gpu_memory_utilization", [0.9]),
        (TorchBackend, load_model, {}, "max_num_reqs", [128]),
    ],
)
def test_a_start_that_runs_out_of_memory_is_repeated_only_with_less(
    tmp_path, monkeypatch, backend, stage, given, name, tried
):
    starts = []
    monkeypatch.setattr(backend, "lacks", lambda self: None)
    monkeypatch.setattr(backend, "identify", lambda self, settings, download: Identity(str(self.version), "weights"))
    monkeypatch.setattr(backend, "start", lambda self, settings, seat: (starts.append(settings[name]), stage()))

    results = raybench.run(TASK | given | {"backend": backend.name, "model_path": str(tmp_path)}, tmp_path / "store")

    assert starts == tried and "out of memory" in results.cases()["error"][0].as_py()
