"""A checkpoint's JSON files, read as data so that none of its code runs."""

import json
from pathlib import Path
from typing import Any

from raybench.errors import ConfigError

_ENCODERS = ("distilbert", "bert", "roberta", "xlm-roberta", "modernbert")


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Check the path, or download it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} is not a JSON object. Download it again.")
    return content


def is_masked_lm(config: dict[str, Any]) -> bool:
    architectures = config.get("architectures") or ()
    return config.get("model_type") in _ENCODERS or any(name.endswith("ForMaskedLM") for name in architectures)
