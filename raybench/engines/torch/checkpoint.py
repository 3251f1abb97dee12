"""A checkpoint's tensors, with a LoRA adapter merged in."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from raybench.config.checkpoint import model_config, read_json
from raybench.errors import ConfigError

_LORA = re.compile(r"(?P<module>.+)\.lora_(?P<half>[AB])(\.default)?(\.weight)?")


class Checkpoint:
    def __init__(self, folder: Path, device: torch.device, adapter: Path | None = None) -> None:
        self.folder = folder
        self.device = device
        self.config = model_config(folder, required=True)
        self._tensors = _read(folder, "model", "pytorch_model")
        self.dtype = self._dtype()
        self._updates = _lora(adapter, self._tensors) if adapter else {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def untaken(self) -> Iterable[str]:
        return self._tensors.keys()

    def take(self, name: str) -> Tensor:
        """A tensor on the device. It is handed out once, so that the model is never held twice."""
        if name not in self._tensors:
            raise ConfigError(f"{self.folder} has no weight {name!r}. Check model_path and model_name.")
        tensor = self._tensors.pop(name).to(self.device)
        if name in self._updates:
            up, down, scale = self._updates.pop(name)
            tensor = tensor.float().addmm(up.to(self.device).float(), down.to(self.device).float(), alpha=scale)
        return tensor.to(self.dtype)

    def finish(self) -> None:
        if self._updates:
            raise ConfigError(
                f"the adapter changes {min(self._updates)}, which this model does not use. Check lora_path."
            )

    def _dtype(self) -> torch.dtype:
        named = getattr(torch, str(self.config.get("dtype")), None)
        if isinstance(named, torch.dtype):
            return named
        return max(self._tensors.values(), key=Tensor.numel).dtype


def _read(folder: Path, stem: str, pickled_stem: str) -> dict[str, Tensor]:
    """The tensors of one file or of its shards."""
    for name in (f"{stem}.safetensors", f"{pickled_stem}.bin"):
        if shards := read_json(folder / f"{name}.index.json").get("weight_map"):
            files = sorted({folder / shard for shard in shards.values()})
            break
        if (folder / name).exists():
            files = [folder / name]
            break
    else:
        files = sorted(folder.glob("*.safetensors"))
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= torch.load(file, "cpu", weights_only=True) if file.suffix == ".bin" else load_file(file)
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{file} cannot be read ({error}). Download it again.") from None
    if not tensors:
        raise ConfigError(f"{folder} holds no weights. Check the path.")
    # The first BERT checkpoints name a layer norm's parameters as TensorFlow did.
    return {n.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): t for n, t in tensors.items()}


def _lora(folder: Path, base: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor, float]]:
    """For each weight that the adapter changes, the two factors and their scale."""
    config = read_json(folder / "adapter_config.json", required=True)
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in _read(folder, "adapter_model", "adapter_model").items():
        if not (match := _LORA.fullmatch(name.removeprefix("base_model.model."))):
            raise ConfigError(f"the adapter {folder} holds {name}, which is not plain LoRA. Merge it with PEFT first.")
        halves.setdefault(match["module"], {})[match["half"]] = tensor
    updates = {}
    for module, pair in halves.items():
        names = (f"{module}.weight", f"model.{module}.weight", f"{module.removeprefix('model.')}.weight")
        target = next((name for name in names if name in base), None)
        if target is None or len(pair) < 2 or not _fits(base[target], pair["B"], pair["A"]):
            raise ConfigError(f"the adapter {folder} does not fit this model at {module}. Check lora_path.")
        updates[target] = pair["B"], pair["A"], _scale(config, module, rank=len(pair["A"]))
    return updates


def _fits(weight: Tensor, up: Tensor, down: Tensor) -> bool:
    return bool(up.shape == (len(weight), len(down)) and down.shape[1:] == weight.shape[1:])


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(alphas, config.get("lora_alpha", 32)) / (rank**0.5 if config.get("use_rslora") else rank))
