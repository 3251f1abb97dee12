"""Constructing Diffulex, and turning the loading failures that it only logs into errors."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from raybench.config.checkpoint import ROPE_FIELDS, model_config, read_json
from raybench.config.diffulex_source import INSTALL_GUIDE, make_importable
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.diffulex import kernels, rules
from raybench.engines.diffulex.ranks import Ranks
from raybench.engines.protocol import Seat
from raybench.errors import ConfigError

_TOKENIZER_FILES = re.compile(r"tokenizer|tokenization_|vocab\.|merges\.|special_tokens_map|added_tokens|chat_template")
_NPU_HOOK = "import torch_npu\nfrom torch_npu.contrib import transfer_to_npu\n"


def construct(settings: Settings, seat: Seat, scratch: Path, ranks: Ranks, *, check_weights: bool) -> Any:
    if seat.share < 1 and settings["num_pages"] <= 0:
        raise ConfigError("on a shared device Diffulex would size its KV cache for all of it. Set num_pages.")
    if seat.device == "npu":
        _map_cuda_to_npu(scratch)
    make_importable()
    try:
        from diffulex import Diffulex
        from diffulex.config import Config
    except ImportError as error:
        raise ImportError(
            f"Diffulex cannot be imported ({error}). Follow its install guide: {INSTALL_GUIDE}"
        ) from error
    known = frozenset(field.name for field in dataclasses.fields(Config))
    rules.check_names(settings, known)
    folder = _model_folder(settings, scratch)
    config = model_config(folder)
    if config.get("dtype") == "float32":
        # Without vLLM, Diffulex's usual norm works in place on a float32 input, which is also the residual.
        os.environ["DIFFULEX_REFERENCE_RMSNORM"] = "1"
    kwargs = settings.engine_kwargs() | _config_with_its_rope(folder, config)
    if attn_impl := kernels.attn_impl(settings, config):
        kwargs["attn_impl"] = attn_impl
    kwargs.update(
        master_addr="127.0.0.1",
        master_port=seat.port,
        shm_name=seat.name,
        device_start=0,
        device_ids=list(range(seat.devices)),
        enable_prefix_caching=settings["timing"] and settings["enable_prefix_caching"],
    )
    if seat.device == "npu" and settings["distributed_backend"] == "nccl":
        kwargs["distributed_backend"] = "hccl"
    adapter = weights.locate(settings["lora_path"]) if settings["use_lora"] else None
    kwargs["lora_path"] = str(_without_dropout(adapter, scratch)) if adapter else ""
    return ranks.start(
        partial(Diffulex, str(folder), **{name: value for name, value in kwargs.items() if name in known}),
        partial(_strict_loader, adapter) if check_weights else contextlib.nullcontext,
    )


def _config_with_its_rope(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Diffulex reads `ROPE_FIELDS` at the top of a config, and takes defaults where transformers 5 has moved them."""
    try:
        from diffulex.hf_config_registry import HFConfigRegistry
    except ImportError:
        return {}  # another layout, which takes no config from outside
    loaded = HFConfigRegistry.load(str(folder))
    lost = {
        name: config[name] for name in ROPE_FIELDS if name in config and getattr(loaded, name, None) != config[name]
    }
    loaded.update(lost)
    return {"hf_config": loaded} if lost else {}


def _map_cuda_to_npu(scratch: Path) -> None:
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    # Each spawned rank needs the same import before Diffulex's own, and spawn runs the parent's main module first.
    (scratch / "npu_rank.py").write_text(_NPU_HOOK)
    main = sys.modules["__main__"]
    main.__spec__, main.__file__ = None, str(scratch / "npu_rank.py")


def _model_folder(settings: Settings, scratch: Path) -> Path:
    """Diffulex reads the tokenizer from the model's folder, so another tokenizer needs a folder of links."""
    model = weights.locate(settings["model_path"])
    if settings["tokenizer_path"] in (None, settings["model_path"]):
        return model
    tokenizer = weights.locate(settings["tokenizer_path"], weights=False)
    linked = scratch / "model"
    linked.mkdir()
    for folder in (model, tokenizer):
        for path in folder.iterdir():
            if bool(_TOKENIZER_FILES.match(path.name)) == (folder is tokenizer):
                os.symlink(path, linked / path.name)
    return linked


def _without_dropout(adapter: Path, scratch: Path) -> Path:
    """Diffulex never leaves training mode, so an adapter's dropout would make greedy answers random."""
    config = adapter / "adapter_config.json"
    if not config.exists():
        return adapter
    linked = scratch / "adapter"
    linked.mkdir()
    for path in adapter.glob("*.safetensors"):
        os.symlink(path, linked / path.name)
    (linked / config.name).write_text(json.dumps(read_json(config) | {"lora_dropout": 0.0}))
    return linked


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


@contextlib.contextmanager
def _strict_loader(adapter: Path | None) -> Iterator[None]:
    """Fill the parameters with NaN before they are loaded: one that stays so was not in the checkpoint."""
    try:
        from diffulex.model import auto_model

        load = auto_model.load_model
    except (ImportError, AttributeError):
        yield  # another layout, in which there is nothing to watch
        return

    def checked_load(model: Any, config: Any) -> Any:
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data.fill_(float("nan"))
        recorder, logger = _Recorder(), logging.getLogger(load.__module__)
        logger.addHandler(recorder)
        try:
            model = load(model, config)
        finally:
            logger.removeHandler(recorder)
        unset = [name for name, parameter in model.named_parameters() if parameter.data.isnan().any()]
        if unset:
            raise ConfigError(
                f"the checkpoint gave no values for {len(unset)} weights, such as {', '.join(unset[:3])}. "
                f"Check that it is complete, in safetensors, and really a {config.model_name} model."
            )
        if adapter is not None:
            _check_adapter(adapter, recorder.records)
        return model

    auto_model.load_model = checked_load
    try:
        yield
    finally:
        auto_model.load_model = load


def _check_adapter(adapter: Path, records: list[logging.LogRecord]) -> None:
    from safetensors import safe_open

    layers = 0
    for path in adapter.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            layers += sum(".lora_A" in name for name in list(file.keys()))
    complaints = [record.getMessage() for record in records if record.levelno >= logging.WARNING]
    counts = (re.search(r"applied to (\d+) layers", record.getMessage()) for record in records)
    applied = next((int(count[1]) for count in counts if count), layers)
    if complaints or not layers or applied < layers:
        reason = complaints[0] if complaints else f"{applied} of the {layers} layers in its safetensors were applied"
        raise ConfigError(f"the adapter {adapter} did not load: {reason}. Check that it was trained for this model.")
