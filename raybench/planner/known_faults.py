"""Samples that an earlier release made wrongly under a key that is still in use. The records of its runs tell which."""

from collections.abc import Iterator
from typing import Any

from raybench.config.checkpoint import read_json
from raybench.engines import weights
from raybench.errors import Missing
from raybench.planner.case import Case
from raybench.store.marker import Marker
from raybench.tasks.protocol import Loaded


def fault_of(case: Case, loaded: Loaded | None, key: str, marker: Marker) -> str | None:
    """Why the samples that count under this key are wrong, if they are."""
    if case.backend.name not in ("diffulex", "server"):
        return None
    # The records of f8ae3de have no `fresh`, and those of 4d1fcb6 no `audits` either.
    earlier = {record["run_id"]: record for record in marker.run_records if "fresh" not in record}
    if not earlier:
        return None
    makers = [(earlier[run_id], device) for run_id, device in marker.makers(key) if run_id in earlier]
    if not makers:
        return None
    if case.backend.name == "diffulex":
        return next(_of_diffulex(case, makers), None)
    prompt = loaded.documents[0].prompts[0] if loaded else None
    if prompt and prompt.is_messages and prompt.stops and marker.share_of_empty_answers(key) > 1 / 2:
        return "most are empty, as when a stop string ends a reply inside its reasoning"
    return None


def _of_diffulex(case: Case, makers: list[tuple[dict[str, Any], str | None]]) -> Iterator[str]:
    settings = case.settings
    is_of_first_release = any("audits" not in record for record, _ in makers)
    is_unmerged = settings["use_lora"] and not settings["pre_merge_lora"]
    if is_of_first_release and is_unmerged and _has_dropout(settings["lora_path"]):
        yield "Diffulex decoded them with the adapter's dropout on"
    on_a_gpu = [record for record, device in makers if record.get("device") == "gpu" and device]
    lacked_vllm = any("vllm" not in record.get("versions", {}) for record in on_a_gpu)
    if lacked_vllm and weights.config_at_hand(settings["model_path"]).get("dtype") == "float32":
        yield "without vLLM, Diffulex's norm overwrote the residual of this float32 checkpoint"


def _has_dropout(adapter: str) -> bool:
    """One that cannot be seen from here may have."""
    try:
        return bool(read_json(weights.locate(adapter, download=False) / "adapter_config.json").get("lora_dropout"))
    except Missing:
        return True
