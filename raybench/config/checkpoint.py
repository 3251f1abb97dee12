"""A checkpoint's JSON files, read as data, so that neither transformers nor the checkpoint's own code runs."""

import json
from pathlib import Path
from typing import Any

from raybench.config.text import read_text
from raybench.errors import ConfigError

_ENCODERS = ("distilbert", "bert", "roberta", "xlm-roberta", "modernbert")
_LLADA_NAMES = {
    "d_model": "hidden_size",
    "mlp_hidden_size": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "max_sequence_length": "max_position_embeddings",
    "activation_type": "hidden_act",
    "weight_tying": "tie_word_embeddings",
}
ROPE_FIELDS = ("rope_theta", "partial_rotary_factor")
"""transformers 4 keeps these at the top of a config, and transformers 5 under `rope_parameters`."""


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    """Empty if there is no such file, unless it is `required`."""
    if not required and not path.is_file():
        return {}
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Check the path, or download it again.") from None


def model_config(folder: Path, *, required: bool = False) -> dict[str, Any]:
    """The values of config.json that are set, each also under transformers' usual name for it."""
    written = read_json(folder / "config.json", required=required)
    config = {name: value for name, value in written.items() if value is not None}
    renamed = {usual: config[other] for other, usual in _LLADA_NAMES.items() if other in config}
    rope = config.get("rope_parameters", {})
    dtype = {"dtype": config["torch_dtype"]} if "torch_dtype" in config else {}
    return dtype | config | renamed | {name: rope[name] for name in ROPE_FIELDS if name in rope}


def is_masked_lm(config: dict[str, Any]) -> bool:
    architectures = config.get("architectures", ())
    return config.get("model_type") in _ENCODERS or any(name.endswith("ForMaskedLM") for name in architectures)
