"""What the stores of earlier releases need, so that their samples are found and their runs tell a pace."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybench.config import fields
from raybench.config.settings import Settings
from raybench.engines.decoding.policy import tokens_for
from raybench.engines.diffulex.backend import WITH_ROPE
from raybench.engines.diffulex.claims import keeps_its_tokens, why_unstudied
from raybench.engines.diffulex.source import CHECKED_VERSION
from raybench.engines.protocol import Identity
from raybench.keys import joined_key
from raybench.planner.case import Case, behaviour, changed
from raybench.planner.engine_cost import EngineCost, efforts_of, kind_of, model_of
from raybench.records import MAX_TOKENS
from raybench.store.marker import Marker

ENDS_WHEN_FULL = "ends_when_full"
"""True in the record of each run whose `exact_length` requests end with their last kept token."""
_ONE_REPLY_MS = 50


class FormerKey(NamedTuple):
    key: str
    fault: str | None = None
    """Why its samples are known to be wrong, if they are."""


def former_key(
    case: Case, identity: Identity, of_documents: list[str], marker: Marker, *, shortcuts: bool
) -> FormerKey | None:
    """The key under which this store has a Diffulex case's samples from an earlier release, if it has any."""
    if case.backend.name != "diffulex":
        return None
    settings, weights = case.settings, identity.weights.removesuffix(WITH_ROPE)
    versions = [case.backend.version_for(settings, identity.version)]
    of_files, _, changes = str(case.backend.version).partition(" ")
    if changes:
        versions.append(of_files)  # 4d1fcb6 told versions apart by every byte of their files
    for version in versions:
        is_alone = settings["timing"] or not shortcuts
        former = case.behaviour if is_alone else _former_behaviour(case, is_checked=version == CHECKED_VERSION)
        if (former, version, weights) == (case.behaviour, versions[0], identity.weights):
            continue
        key = joined_key(former, version, weights, *of_documents)
        key = marker.notes.former.get(key, key)
        if not marker.has_samples(key):
            continue
        if weights != identity.weights and _has_used_transformers_5(marker):
            return FormerKey(key, "Diffulex decoded them with a rope_theta of 10,000 in place of the checkpoint's")
        if not _left_out_a_threshold(settings):
            return FormerKey(key)
        # The samples are those of whichever case came first.
        were_zero = {Settings(config)["add_block_threshold"] == 0 for config in marker.configs_with(key)}
        if len(were_zero) > 1:
            return FormerKey(key, "they served both add_block_threshold 0 and a higher one, whose answers can differ")
        if were_zero == {settings["add_block_threshold"] == 0}:
            return FormerKey(key)
    return None


def _former_behaviour(case: Case, *, is_checked: bool) -> str:
    """As 4d1fcb6 and f8ae3de worked it out, which knew fewer models and fewer equivalent settings."""
    settings = case.settings
    simple: dict[str, Any] = dict.fromkeys(name for name in settings if name.startswith("backend_args."))
    if is_checked:
        simple |= dict.fromkeys(fields.CAPACITY)
    if is_checked and _was_studied(settings):
        simple |= dict.fromkeys(("remask_threshold", "edit_threshold", "page_size", "multi_block_prefix_full"))
        if settings["model_name"] == "sdar":
            simple["accept_threshold"] = None
        for name in ("add_block_threshold", "semi_complete_threshold"):
            simple[name] = None if settings["buffer_size"] == 1 else tokens_for(settings[name], settings["block_size"])
    rule = {"accept_rule": case.rule_key} if case.rule_source else {}
    return behaviour(changed(settings) | rule, case.backend.neutral_fields(), simple)


def _was_studied(settings: Settings) -> bool:
    return settings["model_name"] in ("dream", "sdar", "llada", "fast_dllm_v2") and why_unstudied(settings) is None


def _left_out_a_threshold(settings: Settings) -> bool:
    """Whether the former key had no `add_block_threshold`, although a value of 0 can change this case's answers."""
    has_one_forward = 1 in (settings["max_nfe"], settings["auto_max_nfe_warmup_steps"])
    may_stop_at_prefill = has_one_forward or (settings["max_repetition_run"] or math.inf) <= settings["block_size"]
    return may_stop_at_prefill and settings["buffer_size"] == 1 and _was_studied(settings)


def _has_used_transformers_5(marker: Marker) -> bool:
    versions = (record.get("versions", {}).get("transformers", "4.") for record in marker.run_records)
    return not all(version.startswith("4.") for version in versions)


class Overruns:
    """Up to f8ae3de, an `exact_length` request went on after its last kept token, and counted those forwards."""

    COLUMNS = ("generation_key", "run_id", "output_tokens", "nfe", "decode_nfe", "accepted_at")
    FAULT = "under exact_length, an earlier release counted forwards for tokens beyond max_tokens"

    def __init__(self, marker: Marker) -> None:
        self._runs = {record["run_id"] for record in marker.run_records if not record.get(ENDS_WHEN_FULL)}

    def may_concern(self, case: Case) -> bool:
        settings = case.settings
        has_windows = case.backend.name in ("torch", "diffulex") and keeps_its_tokens(settings)
        return bool(self._runs) and settings["exact_length"] and has_windows

    def keys_in(self, batches: Iterable[pa.RecordBatch], cases: Mapping[str, Case]) -> set[str]:
        """Those of the generation keys in `cases` that have such a sample. The batches have `COLUMNS`."""
        keys = set()
        for batch in batches:
            limits = [cases[key].settings["max_tokens"] for key in batch["generation_key"].to_pylist()]
            for row in batch.filter(pc.equal(batch["output_tokens"], pa.array(limits, pa.int64()))).to_pylist():
                if self._ran_over(row, cases[row["generation_key"]]):
                    keys.add(row["generation_key"])
        return keys

    def corrected(self, row: dict[str, Any], case: Case) -> dict[str, Any] | None:
        """A sample as it would be made today. None if it does not say when its tokens were accepted."""
        if not self._ran_over(row, case):
            return row
        if not (forwards := row["accepted_at"]):
            return None
        counts = {
            "nfe": max(forwards),
            "decode_nfe": max(forwards) - 1,
            "decode_tokens": len(forwards) - forwards.count(1),
        }
        return row | counts | {"finish_reason": MAX_TOKENS}

    def _ran_over(self, row: dict[str, Any], case: Case) -> bool:
        is_full = row["output_tokens"] == case.settings["max_tokens"]
        # A masked LM has no prefill, and no window either.
        if row["run_id"] not in self._runs or not is_full or row["decode_nfe"] == row["nfe"]:
            return False
        return not row["accepted_at"] or row["nfe"] > max(row["accepted_at"])


def engine_costs(record: dict[str, Any], samples: dict[Case, NDArray[np.void]]) -> list[EngineCost]:
    """For a run of the first release, which recorded only its totals. `samples` are those that it made.

    The time from a first sample to a last is taken for work, and the rest for starts.
    """
    cases_of = defaultdict(list)
    for case in samples:
        cases_of[case.engine_key].append(case)
    engines = max(1, record.get("engine_starts", 0) // len(cases_of))
    asked = record.get("rows_asked") or record.get("forwards_asked") or 0
    run = record.get("rows_run") or record.get("forwards_run") or asked
    costs = []
    for cases in cases_of.values():
        first, made = cases[0], np.concatenate([samples[case] for case in cases])
        efforts, times = efforts_of(made["nfe"], made["output_tokens"]), made["created_at"]
        total_s = record.get("device_s", 0) * min(1, len(made) / (record.get("samples_generated") or 1))
        later = efforts[times > times.min() + _ONE_REPLY_MS].sum() / efforts.sum()
        span_s = np.ptp(times) / 1000 * engines * first.backend.devices(first.settings)
        # If most samples came in one reply, their times tell nothing.
        work_s = float(min(span_s / later, total_s or math.inf) if later >= 1 / 2 else total_s / 2)
        widths = Counter(np.unique(made["prompt_key"], return_counts=True)[1].tolist() if run < asked else ())
        cost = EngineCost(
            kind=kind_of(first),
            model=model_of(first),
            starts=engines,
            most_at_once=engines,
            start_s=max(0, total_s - work_s),
            work_s=work_s,
            samples=len(made),
            effort=int(efforts.sum()),
            widths={str(width): count for width, count in widths.items()},
            rows_asked=asked,
            rows_run=run,
        )
        if work_s:
            costs.append(cost)
    return costs
