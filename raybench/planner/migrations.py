"""What the stores of earlier releases need, so that their samples are found and their runs tell a pace."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybench.config import fields, secrets
from raybench.config.points import sealed
from raybench.config.settings import Settings
from raybench.engines.decoding.policy import tokens_for
from raybench.engines.diffulex.backend import WITH_ROPE
from raybench.engines.diffulex.claims import keeps_its_tokens, why_unstudied
from raybench.engines.diffulex.source import CHECKED_VERSION
from raybench.engines.protocol import Identity
from raybench.engines.server import files
from raybench.keys import joined_key, text_key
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
    notice: str | None = None


def former_key(
    case: Case, identity: Identity, of_documents: list[str], key: str, marker: Marker, *, shortcuts: bool
) -> FormerKey | None:
    """The key under which this store has a case's samples from an earlier release, if it has any. `key` is today's."""
    is_alone = case.settings["timing"] or not shortcuts
    version = case.backend.version_for(case.settings, identity.version)
    for weights in filter(None, [identity.weights, identity.former_weights]):
        for spelt, unknown in _as_stored(case, marker, is_alone=is_alone):
            if case.backend.name == "diffulex":
                as_seen = Identity(identity.version, weights)
                if found := _of_diffulex(spelt, as_seen, of_documents, marker, shortcuts=shortcuts):
                    return found
            former = joined_key(spelt.behaviour, version, weights, *of_documents)
            if former == key or key in marker.notes.former:
                continue
            former = marker.notes.former.get(former, former)
            has_samples = marker.has_samples(former) or former in marker.notes.first_files
            # Samples made with a value that the store did not record go to the first value that it sees.
            is_taken = unknown and former in marker.notes.former.values()
            if has_samples and not is_taken and not marker.has_samples(key):
                notice = (
                    f"an earlier release did not record {unknown}. Its samples count for the value that it has now."
                )
                return FormerKey(former, notice=unknown and notice)
    return None


def _as_stored(case: Case, marker: Marker, *, is_alone: bool) -> Iterator[tuple[Case, str | None]]:
    """The case, and then as earlier releases spelt it. They masked fewer values, and gave none a digest.

    Each comes with the name of a setting that can change answers, if its stored form does not tell its value.
    """
    yield case, None
    if case.id_of is None:
        return
    names, rule = case.settings.with_secrets(), {"accept_rule": case.rule_key} if case.rule_source else {}
    options = [
        [stored for stored in marker.spellings(name) if secrets.may_be(sealed(name, stored), case.settings[name])]
        for name in names
    ]
    for values in itertools.product(*options):
        settings = Settings(case.settings | dict(zip(names, values, strict=True)))
        if is_alone:
            former = text_key("alone", case.id_of(changed(settings)), *rule.values())
        else:
            former = behaviour(changed(settings) | rule, case.backend.neutral_fields(), case.backend.simplify(settings))
        unknown = (
            name for name in names if not secrets.may_be(sealed(name, settings[name]), case.settings[name], surely=True)
        )
        yield replace(case, settings=settings, behaviour=former), next(unknown, None)


def renew_inputs(case: Case, key: str, inputs: str, marker: Marker) -> None:
    """f8ae3de noted every file of a server's folders, and not its program. Bring a note that still holds up to date."""
    notes = marker.notes
    first, last = notes.first_files.get(key, ""), notes.last_files.get(key, "")
    if case.backend.name != "server" or not inputs or inputs == last or " " in last:
        return
    is_upgraded = _is_upgraded(case, marker, marker.notes.stored_key(key, None))
    if last and last == files.fingerprint(case.settings, list):
        if first == last:
            notes.first_files[key] = notes.last_files[key] = case.files_key or ""
        elif not is_upgraded:
            notes.former[joined_key(key, inputs)] = joined_key(key, last)
            notes.last_files[key] = inputs
    if is_upgraded and first == last:
        notes.first_files[key] = notes.last_files[key] = f"{notes.first_files.get(key, '')} earlier"


def _is_upgraded(case: Case, marker: Marker, key: str) -> bool:
    """Whether a run that made these samples recorded another version of the server than it has now."""
    runs, program = {run_id for run_id, _ in marker.makers(key)}, case.program or {}
    recorded = (record.get("versions", {}) for record in marker.run_records if record["run_id"] in runs)
    return any(versions.get(name, now) != now for versions in recorded for name, now in program.items())


def _of_diffulex(
    case: Case, identity: Identity, of_documents: list[str], marker: Marker, *, shortcuts: bool
) -> FormerKey | None:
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
