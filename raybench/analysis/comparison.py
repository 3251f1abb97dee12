"""Two stores, or two cases, compared on the documents that they share."""

import dataclasses
import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raybench.analysis import stats
from raybench.analysis.documents import Difference, DocumentReader, difference
from raybench.analysis.front import check_margin
from raybench.analysis.labels import parts_to_tell_apart, path_end, spelt
from raybench.analysis.rows import CaseRow, Row, describe
from raybench.analysis.selection import find_case
from raybench.analysis.source import store_source
from raybench.config import fields
from raybench.config.points import names_files
from raybench.config.settings import Settings
from raybench.errors import ConfigError
from raybench.store.results import ALL, Results

WORSE, INCONCLUSIVE, INCOMPLETE, NOT_COMPARABLE = FAILING = ("worse", "inconclusive", "incomplete", "not comparable")
BETTER, SAME, ADDED = "better", "no change", "added"
_ORDER = (*FAILING, BETTER, SAME, ADDED)
_CIRCUMSTANCES = ("backend_version", "weights_key", "device_model")


@dataclass
class Side:
    label: str
    rows: list[CaseRow]
    swept: list[str]
    documents: DocumentReader
    is_one_case: bool


def open_side(side: Results | str | os.PathLike[str], sweep: str | None) -> Side:
    """Results, or `STORE`, `STORE@SWEEP` or `STORE@CASE`."""
    if isinstance(side, Results):
        return _side(side, "", is_case=False)
    location = os.fspath(side)
    store, _, name = location.rpartition("@")
    if not store or "/" in name or os.path.exists(os.path.expanduser(location)):
        store, name = location, ""
    sweeps = Results(store).sweeps()
    is_case = name not in ("", ALL, *(entry[key] for entry in sweeps for key in ("name", "id")))
    return _side(Results(store, sweep=(sweep or ALL) if is_case else (name or sweep)), name, is_case=is_case)


def _side(results: Results, name: str, *, is_case: bool) -> Side:
    source = store_source(results)
    assert source.documents is not None
    # A group has no samples of its own, and its members are compared one by one.
    rows = [row for row in source.rows if not row["members"]]
    if is_case:
        case_id = find_case(name, (row["case_id"] for row in source.rows), source.label)
        rows = [row for row in source.rows if row["case_id"] == case_id]
    if not rows:
        raise ConfigError(f"{source.label} has no cases yet. Run a sweep into it first.")
    return Side(f"{source.label}@{name}" if name else source.label, rows, source.swept, source.documents, is_case)


@dataclass
class Match:
    old: CaseRow | None
    new: CaseRow | None
    params: dict[str, Any]
    verdict: str = SAME
    reason: str | None = None
    change: Difference | None = None
    p_holm: float | None = None
    documents_to_decide: int | None = None
    throughput_ratio: float | None = None
    throughput_note: str | None = None
    differs: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def case(self) -> CaseRow:
        return self.new or self.old or CaseRow()

    @property
    def name(self) -> str:
        params = describe(self.params, list(self.params))
        return f"{self.case['case_id'][:8]} ({self.case['task']}{', ' if params else ''}{params})"

    def row(self) -> Row:
        old, new, change = self.old or CaseRow(), self.new or CaseRow(), self.change
        paired = dataclasses.asdict(change.paired) if change else {}
        ends = {"difference_points": "difference", "difference_low": "low", "difference_high": "high"}
        return {
            **{"old_case_id": old.get("case_id"), "new_case_id": new.get("case_id"), "task": self.case["task"]},
            **self.params,
            **{"verdict": self.verdict, "reason": self.reason, "n_docs": paired.get("n")},
            **{"old_score": old.get("score"), "new_score": new.get("score")},
            **{name: paired[key] * 100 / new["score_scale"] if paired else None for name, key in ends.items()},
            **{"lost": change and len(change.lost), "gained": change and len(change.gained)},
            **{"test": paired.get("test"), "p": paired.get("p"), "p_holm": self.p_holm},
            "documents_to_decide": self.documents_to_decide,
            **{"old_tpf": old.get("tpf"), "new_tpf": new.get("tpf"), "throughput_ratio": self.throughput_ratio},
            **{"lost_doc_ids": change and change.lost, "gained_doc_ids": change and change.gained},
            "differs": self.differs,
            "simulated": bool(old.get("simulated") or new.get("simulated")),
        }


@dataclass
class Comparison:
    old: str
    new: str
    alpha: float
    matches: list[Match]
    """The failing ones first."""

    @property
    def failed(self) -> bool:
        return any(match.verdict in FAILING for match in self.matches)

    def summary(self) -> str:
        counts = Counter(match.verdict for match in self.matches)
        outcome = ", ".join(verdict for verdict in FAILING if counts[verdict]) or "no regression"
        tally = ", ".join(f"{verdict} {counts[verdict]:,}" for verdict in _ORDER if counts[verdict])
        return f"{outcome.capitalize()}: {self.new} against {self.old} (cases: {tally}; level {self.alpha:g})."

    def remarks(self) -> list[str]:
        """What else differs, and why throughput was not compared."""
        found = Counter(
            f"{name} differs: {before} -> {after}"
            for match in self.matches
            for name, (before, after) in match.differs.items()
        )
        found.update(match.throughput_note for match in self.matches if match.throughput_note)
        pairs = sum(bool(match.old and match.new) for match in self.matches)
        return [f"{text} (in {count:,} of {pairs:,} cases)" if count < pairs else text for text, count in found.items()]


def compare(old: Side, new: Side, *, alpha: float, slowdown: float, within: float) -> Comparison:
    """`alpha` bounds the chance of any false alarm over the scores. `slowdown` is the percent of throughput spared.

    A case passes only if its documents rule out a loss of more than `within` points.
    """
    check_margin(within)
    if not 0 < alpha < 1:
        raise ConfigError(f"--alpha is {alpha}, but must be between 0 and 1, such as 0.05.")
    matches = _match(old, new)
    pairs = [(match, match.old, match.new) for match in matches if match.old and match.new]
    old.documents.load(before for _, before, _ in pairs)
    new.documents.load(after for _, _, after in pairs)
    for match, before, after in pairs:
        match.differs = _differences(before, after, old.documents, new.documents)
        obstacle = _obstacle(before, after, old.documents, new.documents)
        if not obstacle or obstacle[0] == INCOMPLETE:
            match.change = difference(old.documents.scores(before), new.documents.scores(after), after)
        if not obstacle and match.change is None and before["score"] != after["score"]:
            obstacle = NOT_COMPARABLE, f"{after['metric']} is no mean over documents, so no paired test applies"
        match.verdict, match.reason = obstacle or (SAME, None)
    tested = [(match, match.change) for match in matches if match.change and match.verdict == SAME]
    verdicts = judge([change.paired for _, change in tested], [match.case.direction for match, _ in tested], alpha)
    for (match, change), (verdict, p_holm) in zip(tested, verdicts, strict=True):
        match.verdict, match.p_holm = verdict, p_holm
        if verdict != SAME:
            counts = f"lost {len(change.lost):,} and gained {len(change.gained):,} of {change.paired.n:,} documents"
            match.reason = f"{counts} (p = {change.paired.p:.2g}" + (
                f", corrected {p_holm:.2g})" if len(tested) > 1 else ")"
            )
        if verdict == SAME and (change.lost or change.gained):
            _hold_to_margin(match, change.paired, within)
    for match, before, after in pairs:
        _compare_throughput(match, before, after, slowdown)
    return Comparison(old.label, new.label, alpha, sorted(matches, key=lambda match: _ORDER.index(match.verdict)))


def _hold_to_margin(match: Match, paired: stats.Paired, within: float) -> None:
    """Finding no loss means little where the documents are too few to show one."""
    per_point = -match.case.direction * match.case.scale / 100
    loss, worst = paired.difference / per_point, max(paired.low / per_point, paired.high / per_point)
    if worst <= within:
        return
    match.verdict = INCONCLUSIVE
    match.reason = f"{paired.n:,} documents allow a loss of {worst:.2f} points, and --within is {within:g}"
    # The interval narrows with the root of the count, until it leaves out either the margin or no loss at all.
    if (gap := max(within - loss, loss)) > 0:
        reach = (paired.high - paired.low) / 2 / abs(per_point)
        match.documents_to_decide = stats.rounded_up(max(paired.n * (reach / gap) ** 2, paired.n + 1))
        match.reason += f". About {match.documents_to_decide:,} in all would give an even chance of deciding"


def judge(changes: Sequence[stats.Paired], directions: Sequence[int], alpha: float) -> list[tuple[str, float]]:
    """Each change's verdict and its corrected p-value."""
    corrected = stats.holm([change.p for change in changes])
    return [
        (SAME if p > alpha else WORSE if sign * change.difference < 0 else BETTER, p)
        for change, sign, p in zip(changes, directions, corrected, strict=True)
    ]


def _match(old: Side, new: Side) -> list[Match]:
    """By the task, and the settings that tell a store's cases apart. Whatever else changed is what is on trial."""
    if old.is_one_case and new.is_one_case:
        return [Match(old.rows[0], new.rows[0], {})]
    names = _varied_settings(old, new)
    kept = {name: _parts_to_keep(name, old, new) for name in names if names_files(name)}
    found: dict[tuple[str, int], Match] = {}
    for side in (old, new):
        seen: Counter[str] = Counter()
        for row in side.rows:
            params = {name: row.settings.get(name) for name in names}
            ends = {name: path_end(spelt(params[name]), parts) for name, parts in kept.items()}
            key = json.dumps([row["task"], params | ends], sort_keys=True)
            seen[key] += 1
            match = found.setdefault((key, seen[key]), Match(None, None, params))
            if side is old:
                match.old = row
            else:
                match.new = row
    matches = list(found.values())
    paired = [match for match in matches if match.old and match.new]
    for match in matches:
        if not paired:
            match.verdict, match.reason = NOT_COMPARABLE, "the other side has no case of this task and these settings"
        elif match.new is None:
            match.verdict, match.reason = INCOMPLETE, "the new side lacks this case"
        elif match.old is None:
            match.verdict = ADDED
    return paired if paired and (old.is_one_case or new.is_one_case) else matches


def _parts_to_keep(name: str, *sides: Side) -> int:
    """Paths match by as little of their end as tells a side's own apart, since the sides may lie in other folders."""
    return max(parts_to_tell_apart({spelt(row.settings.get(name)) for row in side.rows}) for side in sides)


def _varied_settings(old: Side, new: Side) -> list[str]:
    """Those that differ among a task's cases on either side. The new side's swept ones come first."""
    varied: list[str] = []
    for side in (old, new):
        firsts: dict[str, Settings] = {}
        for row in side.rows:
            first = firsts.setdefault(row["task"], row.settings)
            varied += [name for name in first | row.settings if first.get(name) != row.settings.get(name)]
    names = dict.fromkeys([*(name for name in new.swept if name in varied), *varied])
    return [name for name in names if name not in fields.INCIDENTAL]


def _differences(
    old: CaseRow, new: CaseRow, old_documents: DocumentReader, new_documents: DocumentReader
) -> dict[str, tuple[Any, Any]]:
    before, after = old.settings, new.settings
    values = {name: (before.get(name), after.get(name)) for name in before | after}
    values |= {name: (old[name], new[name]) for name in (*_CIRCUMSTANCES, "n_docs_total") if old[name] and new[name]}
    differs = {name: pair for name, pair in values.items() if pair[0] != pair[1] and name not in fields.INCIDENTAL}
    if old["documents_key"] and new["documents_key"]:
        was, now = old_documents.set_of(old), new_documents.set_of(new)
        if was.content == now.content and (was.prompts, was.scoring) != (now.prompts, now.scoring):
            name = "prompts" if was.prompts != now.prompts else "scoring"
            differs[f"{name}_key"] = getattr(was, name), getattr(now, name)
    return differs


def _obstacle(
    old: CaseRow, new: CaseRow, old_documents: DocumentReader, new_documents: DocumentReader
) -> tuple[str, str] | None:
    if old["task"] != new["task"]:
        return NOT_COMPARABLE, f"the tasks differ: {old['task']} and {new['task']}"
    if old["metric"] and new["metric"] and old["metric"] != new["metric"]:
        return NOT_COMPARABLE, f"the metrics differ: {old['metric']} and {new['metric']}"
    if old["simulated"] != new["simulated"]:
        return NOT_COMPARABLE, "one side is simulated"
    if old_documents.exam(old)[0] != new_documents.exam(new)[0]:
        return NOT_COMPARABLE, "the task_args differ, so the questions do"
    before, after = old.settings, new.settings
    for name in fields.LOAD:
        if (before[name] or None) != (after[name] or None):
            return NOT_COMPARABLE, f"the loads differ: {name} is {spelt(before[name])} and {spelt(after[name])}"
    was, now = old_documents.keys(old), new_documents.keys(new)
    shared = len(np.intersect1d(was, now))
    if shared < min(len(was), len(now)):
        return NOT_COMPARABLE, f"the documents differ: {shared:,} of {len(was):,} and {len(now):,} are shared"
    for name, row in (("new", new), ("old", old)):
        if row["status"] != "done":
            return (
                INCOMPLETE,
                f"the {name} case is {row['status']}: {row['n_docs']:,} of {row['n_docs_total']:,} scored",
            )
    if shared < len(was):
        return INCOMPLETE, f"the new case has only {shared:,} of the old one's {len(was):,} documents"
    if old["score"] is None or new["score"] is None or math.isnan(old["score"] + new["score"]):
        return NOT_COMPARABLE, "a side has no score"
    return None


def _compare_throughput(match: Match, old: CaseRow, new: CaseRow, slowdown: float) -> None:
    speed = "output_tokens_per_s"
    if not (old["timed"] or new["timed"]) or match.verdict in (INCOMPLETE, NOT_COMPARABLE):
        return
    if not (old["timed"] and new["timed"] and old[speed] and new[speed]):
        match.throughput_note = "throughput is not compared: only one side was timed"
    elif old["device_model"] != new["device_model"] or not old["device_model"]:
        match.throughput_note = "throughput is not compared: the hardware differs, or is not known"
    elif old["n_docs"] != new["n_docs"]:
        match.throughput_note = "throughput is not compared: the loads differ"
    else:
        match.throughput_ratio = new[speed] / old[speed]
        # Rounds are too few for a test, so the benefit of the doubt goes to the new side.
        if (new.get(f"{speed}_max") or new[speed]) < (old.get(f"{speed}_min") or old[speed]) * (1 - slowdown / 100):
            fall = f"throughput fell from {old[speed]:,.1f} to {new[speed]:,.1f} tokens per second"
            match.verdict, match.reason = WORSE, "; ".join(filter(None, [match.reason, fall]))
