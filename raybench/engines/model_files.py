"""Which files of a model's folder can change its answers. People also keep notes, results and scripts there."""

import re
from collections.abc import Iterable
from pathlib import Path

_READ_BY_NAME = re.compile(r"vocab|merges|token|spiece|bpe|dict|template|^(modeling|configuration)_|^__init__")
_ONLY_IF_NAMED = (".txt", ".py", ".sh", ".ipynb", ".csv", ".html", ".pdf", ".png", ".jpg", "")
_OF_A_RUN = re.compile(
    r"(^|[-_.])(results?|metrics|scores|eval|samples|predictions|logs?|notes?|readme|trainer|training|optimizer"
    r"|scheduler|rng|wandb)([-_.\d]|$)"
)
_NAMES_OTHERS = re.compile(r"config\.json$|\.py$")


def that_count(files: Iterable[Path]) -> list[Path]:
    """Text and code count under the names that loaders know, or if a config or code that counts names them."""
    files = list(files)
    counted = [file for file in files if _counts_by_name(file)]
    for file in counted:  # grows as it is walked
        if _NAMES_OTHERS.search(file.name):
            words = set(re.findall(r"[\w-]+", text := file.read_text(errors="replace")))
            named = (each for each in files if each.name in text or (each.suffix == ".py" and each.stem in words))
            counted += [each for each in named if each not in counted]
    return [file for file in files if file in counted]


def _counts_by_name(file: Path) -> bool:
    name = file.name.lower()
    if file.suffix in _ONLY_IF_NAMED:
        return bool(_READ_BY_NAME.search(name))
    # Weights count whatever they are called. A trainer saves its own state as `training_args.bin` and the like.
    return file.suffix in (".safetensors", ".gguf") or "model" in name or not _OF_A_RUN.search(name)
