import importlib.util
import itertools
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from raybench.config.settings import Settings
from raybench.engines.protocol import Seat, SettingError
from raybench.engines.torch.backend import TorchBackend
from raybench.engines.torch.devices import Accelerator
from raybench.errors import ConfigError
from tests.engines.torch_kit import tiny

BACKEND = TorchBackend()


def case(**settings):
    return Settings({"backend": "torch", "model_path": "/nowhere"} | settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tensor_parallel_size": 2}, "one device"),
        ({"data_parallel_size": 2}, "one device"),
        ({"expert_parallel_size": 2}, "cannot honour"),
        ({"decoding_strategy": "multibd"}, "Did you mean 'multi_bd'"),
        ({"decoding_strategy": "dmax"}, "diffulex backend"),
        ({"model_name": "llada2_mini"}, "llada2_mini"),
        ({"model_name": "fast_dllm_v2"}, "Set decoding_strategy to multi_bd"),
        ({"sampling_mode": "edit"}, "cannot honour"),
        ({"use_lora": True}, "Set lora_path"),
        ({"backend_args.share_forward": False}, "Did you mean 'share_forwards'"),
        ({"backend_args.share_memory_mb": -1}, "is -1"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(settings, words):
    with pytest.raises(SettingError, match=words) as raised:
        BACKEND.check(case(**settings))

    assert set(settings) <= set(raised.value.names)


def test_settings_that_change_no_answer_are_accepted_and_stay_out_of_the_key():
    settings = case(page_size=4, block_size=7, max_num_reqs=3, remask_threshold=0.1, token_merge_top_k=4)
    settings["backend_args.share_forwards"] = False

    BACKEND.check(settings)

    ignored = BACKEND.neutral_fields() | {name for name, value in BACKEND.simplify(settings).items() if value is None}
    assert set(settings) - ignored == {"backend", "model_path", "block_size"}


def simplified(settings):
    merged = settings | BACKEND.simplify(case(**settings))
    return frozenset((name, value) for name, value in merged.items() if value is not None)


@pytest.mark.parametrize("family", ["dream", "sdar"])
@pytest.mark.parametrize("stop", [{}, {"max_nfe": 1}, {"max_repetition_run": 3}])
def test_cases_called_equivalent_get_equal_answers(tiny_models, family, stop):
    axes = {
        "buffer_size": (1, 3),
        "add_block_threshold": (0.0, 0.1, 0.25, 0.3, 1.0),
        "semi_complete_threshold": (0.0, 0.25, 0.6, 0.75, 1.0),
        "token_stability_threshold": (0.0, 0.5),
        "accept_threshold": (0.6, 0.9),
    }
    fixed = {"model_name": family, "block_size": 4, "max_tokens": 24, "max_nfe": 100} | stop
    cases = [fixed | dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    work = [(prompt, settings) for prompt in ("Four", "Seven..") for settings in cases]
    groups = {}

    for (prompt, settings), answer in zip(work, tiny(tiny_models, family).together(work), strict=True):
        outcome = (tuple(answer.output_ids), answer.nfe, answer.finish_reason)
        groups.setdefault((prompt, simplified(settings)), set()).add(outcome)

    assert all(len(outcomes) == 1 for outcomes in groups.values())
    assert len(groups) < len(work) / 6


def test_a_threshold_on_the_edge_of_a_count_is_compared_as_diffulex_does():
    low, edge, high = (simplified({"block_size": 25, "add_block_threshold": t}) for t in (0.25, 0.28, 0.281))

    assert low == edge != high


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("add_block_threshold", {"buffer_size": 1}, "no effect at buffer_size 1"),
        ("semi_complete_threshold", {}, "steps of 1/32"),
        ("accept_threshold", {"model_name": "sdar"}, "sdar_fixed_threshold"),
        ("max_tokens", {"dataset_name": "infill"}, "infill"),
    ],
)
def test_an_axis_without_effect_is_explained(name, settings, words):
    assert words in BACKEND.explain(name, case(**settings))


def test_lifting_sdars_threshold_makes_accept_threshold_count():
    settings = case(model_name="sdar", accept_threshold=0.5, max_tokens=1024)
    assert "0.95" in next(iter(BACKEND.notices(settings)))

    settings["backend_args.sdar_fixed_threshold"] = False

    assert "accept_threshold" not in BACKEND.simplify(settings)
    assert not list(BACKEND.notices(settings))


def test_only_decoders_get_the_notice_about_their_window(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "roberta"}')

    assert "exact_length" in next(iter(BACKEND.notices(case())))
    assert not list(BACKEND.notices(case(dataset_name="infill")))
    assert not list(BACKEND.notices(case(model_path=str(tmp_path))))


def test_the_identity_follows_the_weights_and_not_their_path(tiny_models, tmp_path):
    folders = tiny_models / "dream", shutil.copytree(tiny_models / "dream", tmp_path / "copy"), tiny_models / "sdar"

    first, copy, other = (BACKEND.identify(case(model_path=str(folder)), download=False) for folder in folders)

    assert first == copy != other


@pytest.mark.skipif(torch.cuda.is_available() or importlib.util.find_spec("torch_npu"), reason="has an accelerator")
def test_a_missing_accelerator_is_an_error_and_never_the_cpu(tiny_models):
    with pytest.raises(ConfigError, match="torch_npu"):
        BACKEND.check_device("npu")
    for device, words in (("gpu", "sees none"), ("npu", "torch_npu")):
        with pytest.raises(ConfigError, match=words):
            BACKEND.start(case(model_path=str(tiny_models / "dream")), Seat(device))


@pytest.mark.parametrize(("device", "kind"), [("gpu", "cuda"), ("npu", "npu")])
def test_a_seat_takes_its_share_of_local_device_0(monkeypatch, device, kind):
    api = mock.Mock(**{"max_memory_allocated.return_value": 5})
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace())
    monkeypatch.setattr("raybench.engines.torch.devices.torch", SimpleNamespace(device=lambda *a: a, **{kind: api}))

    accelerator = Accelerator(Seat(device, share=0.25))

    assert (accelerator.device, accelerator.peak_bytes()) == ((kind, 0), 5)
    api.set_per_process_memory_fraction.assert_called_once_with(0.25, 0)
