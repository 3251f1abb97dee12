"""What a checkpoint's files say against a case. A default that they contradict is refused, and a choice is noted."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from raybench.config import tokenizer_files
from raybench.config.checkpoint import is_masked_lm, model_config, read_json
from raybench.config.fields import DEFAULTS
from raybench.config.settings import Settings
from raybench.engines.decoding.families import FAMILIES
from raybench.engines.protocol import SettingError

_LLADA2 = tuple(name for name in FAMILIES if name.startswith("llada2"))
_BY_MODEL_TYPE = {
    "Dream": ("dream", "diffucoder", "dream_reasoner"),
    "FastdLLMV2": ("fast_dllm_v2",),
    "Fast_dLLM_Qwen": ("fast_dllm_v2",),
    "llada2_moe": _LLADA2,
    **{name: (name,) for name in ("llada", "sdar", "sdar_moe", "diffusion_gemma")},
}
_BY_TENSOR = {
    "transformer.wte": ("llada",),
    "attention.query_key_value": _LLADA2,
    "self_attn.q_norm": ("sdar", "dream_reasoner", "sdar_moe", "diffusion_gemma"),
    "self_attn.q_proj.bias": ("dream", "diffucoder", "fast_dllm_v2", "stable_diffcoder"),
    "self_attn.q_proj": ("stable_diffcoder",),
}
"""For a checkpoint with a stock `model_type`. The first that it has decides."""
_MASK_LIKE = re.compile(r"\W+(\w+_)?mask\W+", re.IGNORECASE)


class CheckpointFiles:
    """The folders of one model that are on this machine. Each file is read once."""

    def __init__(self, model: Path, tokenizer: Path | None, adapter: Path | None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.config = model_config(model)
        self.is_adapter = not self.config and (model / "adapter_config.json").is_file()
        described = read_json(adapter / "adapter_config.json") if adapter else {}
        self.adapter_base: str | None = described.get("base_model_name_or_path")

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        added = tokenizer_files.special_tokens(self._tokenizer, self._model).added if self._tokenizer else {}
        return {int(number): text for number, text in added.items()}

    @cached_property
    def mask_token(self) -> str | None:
        return tokenizer_files.named_tokens(self._tokenizer).get("mask_token") if self._tokenizer else None

    @cached_property
    def mask_ids(self) -> dict[str, int]:
        """By the file that names it, in the order in which engines look."""
        ids = {
            "config.json": self.config.get("mask_token_id"),
            "the tokenizer": next((key for key, text in self.added_tokens.items() if text == self.mask_token), None),
            "generation_config.json": read_json(self._model / "generation_config.json").get("mask_token_id"),
        }
        return {file: number for file, number in ids.items() if isinstance(number, int)}

    @cached_property
    def model_names(self) -> tuple[str, ...]:
        """Those that fit it. Empty if its files do not tell."""
        if names := _BY_MODEL_TYPE.get(str(self.config.get("model_type"))):
            return names
        tensors = " ".join(self._tensor_names())
        return next((names for part, names in _BY_TENSOR.items() if part in tensors), ())

    def _tensor_names(self) -> list[str]:
        if index := read_json(self._model / "model.safetensors.index.json"):
            return list(index.get("weight_map", ()))
        try:
            with safe_open(self._model / "model.safetensors", "numpy") as file:
                return list(file.keys())
        except (OSError, SafetensorError):
            return []


def check(settings: Settings, files: CheckpointFiles) -> Iterator[str]:
    """Gives notices, or raises `SettingError`."""
    model = settings["model_path"]
    if files.is_adapter:
        raise SettingError(
            f"{model} is an adapter. Name it in lora_path, with use_lora: true, and its base in model_path.",
            "model_path",
        )
    if not files.config:
        return
    yield from _of_family(settings, files)
    yield from _of_mask(settings, files)
    yield from _of_sizes(settings, files.config)
    if method := files.config.get("quantization_config"):
        kind = method.get("quant_method", "unnamed") if isinstance(method, dict) else method
        yield f"{model} is quantized ({kind}), and this backend reads plain weights only. Give those in model_path."
    base, own = (Path(name.partition("@")[0]).name.casefold() for name in (files.adapter_base or model, model))
    if base != own:
        yield f"{settings['lora_path']} was trained on {files.adapter_base}. Check that model_path, {model}, is that."


def _of_family(settings: Settings, files: CheckpointFiles) -> Iterator[str]:
    name, fitting = settings["model_name"], files.model_names
    if is_masked_lm(files.config):
        if name != DEFAULTS["model_name"] or settings["backend"] != "torch":
            problem = f"{settings['model_path']} is a masked LM. Use backend: torch, and remove model_name."
            raise SettingError(problem, "model_name", "model_path")
        return
    if not fitting or name in fitting or name not in FAMILIES:
        return
    problem = f"{settings['model_path']} is no {name} model by its files. Set model_name: {' or '.join(fitting)}."
    if "model_name" not in settings:
        raise SettingError(f"model_name is {name} by default, and {problem}", "model_path")
    yield problem


def _of_mask(settings: Settings, files: CheckpointFiles) -> Iterator[str]:
    model, mask, said = settings["model_path"], settings["mask_token_id"], files.mask_ids
    if mask == DEFAULTS["mask_token_id"]:
        if files.mask_token or "config.json" in said:
            mask = next(iter(said.values()), mask)
        elif (said or files.added_tokens) and _needs_a_mask(settings, files):
            yield from _of_default_mask(settings, files)
            return
    elif mask >= (size := files.config.get("embedding_size") or files.config.get("vocab_size") or mask + 1):
        advice = f"Set it to {next(iter(said.values()))}." if said else "Set it to the id of the model's mask token."
        raise SettingError(f"mask_token_id is {mask}, but {model} has only {size} tokens. {advice}", "mask_token_id")
    if others := [f"{number} in {file}" for file, number in said.items() if number != mask]:
        yield (
            f"engines use mask_token_id {mask}, but that of {model} is {' and '.join(others)}. A wrong mask spoils "
            "every answer, so check mask_token_id."
        )


def _needs_a_mask(settings: Settings, files: CheckpointFiles) -> bool:
    """A masked LM's tokenizer class knows its own."""
    return settings["model_name"] != "diffusion_gemma" and not is_masked_lm(files.config)


def _of_default_mask(settings: Settings, files: CheckpointFiles) -> Iterator[str]:
    """Engines find no mask in this checkpoint, and take Dream's."""
    mask = settings["mask_token_id"]
    alike = (number for number, text in files.added_tokens.items() if _MASK_LIKE.fullmatch(text))
    likely = [*files.mask_ids.values(), *alike]
    if mask in likely:
        return
    advice = f"Set mask_token_id: {likely[0]}." if likely else "If it is a diffusion model, set mask_token_id."
    problem = f"neither config.json nor the tokenizer of {settings['model_path']} names a mask, and {mask} is none."
    if "mask_token_id" not in settings:
        raise SettingError(f"{problem} {advice}", "model_path")
    yield f"{problem} {advice}"


def _of_sizes(settings: Settings, config: dict[str, Any]) -> Iterator[str]:
    model = settings["model_path"]
    trained, longest = config.get("block_size") or config.get("bd_size"), config.get("max_position_embeddings")
    if isinstance(trained, int) and settings["block_size"] > trained:
        yield f"{model} has blocks of {trained} by its config.json, and a larger block_size can cost it accuracy."
    if isinstance(longest, int) and settings.get("max_model_len", 0) > longest:
        yield f"{model} has only {longest} positions, so a max_model_len above that acts as {longest}."
