"""From a source and a command's options to groups of points that may be ranked together."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raybench.analysis import means
from raybench.analysis.documents import Row, direction, settings_of
from raybench.analysis.points import SCORES, TASKS, THROUGHPUTS, Group, Source, is_truncated, number_column, some
from raybench.analysis.selection import Condition, Names, find_column, find_columns
from raybench.config import fields
from raybench.config.fields import is_number
from raybench.config.order import natural
from raybench.errors import ConfigError, suggest

_UNFINISHED = ("failed", "partial", "pruned")
_COST = re.compile(r"nfe|truncated|.*(latency|ttft).*|.*(?<!_per)_(s|ms|bytes)")
_SEEDS = ("seed", "fewshot_seed")
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Query:
    """The options that `best`, `pareto`, `aup`, `table` and `plot` share."""

    x: str | None = None
    y: str | None = None
    by: Names = None
    minimize: Names = None
    average: bool = False
    where: Names = None
    mean_over: Names = None
    task: str | None = None


def is_cost(name: str) -> bool:
    """Whether less is better in the column of this name."""
    return bool(_COST.fullmatch(name))


def rank(source: Source, query: Query, *, quietly: bool = False) -> list[Group]:
    """The groups that a query asks for. What is left out or kept apart gets a notice, unless `quietly`."""
    x = number_column(source, query.x, ("tpf", *THROUGHPUTS), "--x")
    y = number_column(source, query.y, SCORES, "--y")
    by, costs, repeated = (
        find_columns(names, source.columns, source.label) for names in (query.by, query.minimize, query.mean_over)
    )
    if not {*TASKS, "dataset_name"}.isdisjoint(repeated):
        raise ConfigError("--mean-over is for repeats, such as seeds. For the mean over tasks, use --average.")
    for name in {x, y} - {*costs}:
        if is_cost(name):
            costs.append(name)
            log.info(f"less {name} counts as better.")
    texts = [query.where] if isinstance(query.where, str) else query.where or ()
    conditions = [Condition(text, source.columns, source.label) for text in texts]
    if query.task is not None:
        source = _of_task(source, query.task)
    # The other conditions choose among the candidates, and do not take their reference away.
    source = _where(source, [c for c in conditions if c.column in (*TASKS, "dataset_name", *repeated)])

    def combined(rows: list[Row], *, quietly: bool) -> list[Row]:
        rows = means.over_repeats(source, rows, repeated, x, y) if repeated else rows
        return means.over_tasks(source, rows, x, y, quietly=quietly) if query.average else rows

    rows = combined(usable(_where(source, conditions), x, y, quietly=quietly), quietly=quietly)
    if not rows:
        raise ConfigError(f"{source.label}: no setting has a result on every task. Leave --average out.")
    everything = combined(usable(source, x, y, quietly=True), quietly=True) if conditions else rows
    groups = split(source, rows, x, y, by, costs, references=everything)
    if not quietly:
        _tell_of_groups(source, groups, by)
    return groups


def _of_task(source: Source, task: str) -> Source:
    column = source.first_of(TASKS) or find_column("task", source.columns, source.label)
    rows = [row for row in source.rows if str(row[column]) == task]
    if not rows:
        known = {str(row[column]) for row in source.rows}
        raise ConfigError(f"{source.label} has no task {task!r}. {suggest(task, known)}")
    return replace(source, rows=rows)


def _where(source: Source, conditions: Sequence[Condition]) -> Source:
    for condition in conditions:
        rows = condition.choose(source.rows)
        if not rows:
            values = sorted({str(row[condition.column]) for row in source.rows}, key=natural)
            raise ConfigError(f"{source.label}: no row meets {condition}. Its {condition.column} is {some(values)}.")
        source = replace(source, rows=rows)
    return source


def _tell_of_groups(source: Source, groups: list[Group], by: list[str]) -> None:
    apart = list(dict.fromkeys(name for group in groups for name in group.labels if name not in by))
    if len(groups) > len({repr([group.labels[name] for name in by]) for group in groups}):
        has_tasks = any(len({group.labels.get(name) for group in groups}) > 1 for name in TASKS)
        hint = " --average ranks the mean over tasks." if has_tasks else ""
        log.info(f"rows on different tasks or documents are ranked apart, by {', '.join(apart)}.{hint}")
    for caveat in dict.fromkeys(caveat for group in groups for caveat in caveats(source, group)):
        log.warning(caveat)


def usable(source: Source, x: str, y: str, *, quietly: bool = False) -> list[Row]:
    found, left_out = [], defaultdict(list)
    for row in source.rows:
        lacking = [f"no {name}" for name in (y, x) if not is_number(row[name])]
        if row.get("status") in _UNFINISHED or lacking:
            left_out[row["status"] if row.get("status") in _UNFINISHED else lacking[0]].append(source.name(row))
        else:
            found.append(row)
    reasons = "; ".join(f"{reason}: {some(names)}" for reason, names in left_out.items())
    if not found:
        fix = "Let the run finish" if source.documents else "Fill them in"
        fix = "Run it with `timing: true`" if f"no {x}" in left_out and source.documents and x != "tpf" else fix
        raise ConfigError(
            f"{source.label} has no finished row with both {y} and {x} ({reasons or 'it is empty'}). "
            f"{fix}, or name other columns with --x and --y."
        )
    if left_out and not quietly:
        log.info(f"{len(source.rows) - len(found):,} of {len(source.rows):,} rows are left out ({reasons}).")
    return distinct(source, found)


def distinct(source: Source, rows: list[Row]) -> list[Row]:
    """Sweeps that reach the same files by other paths have other ids for one case. It counts once."""
    if not source.documents or len({row["sweep"] for row in rows}) < 2:
        return rows
    kept: dict[str, Row] = {}
    for row in rows:
        settings = settings_of(row).changed()
        given = sorted(item for item in settings.items() if item[0] not in fields.PATHS | fields.INCIDENTAL)
        key = repr([given, *(row[name] for name in ("task", "generation_key", "documents_key", "score"))])
        if key not in kept or row["reference"]:
            kept[key] = row
    return list(kept.values())


def split(
    source: Source,
    rows: Sequence[Row],
    x: str,
    y: str,
    by: Sequence[str] = (),
    costs: Sequence[str] = (),
    references: Iterable[Row] | None = None,
) -> list[Group]:
    """Each group is also given the rows that are marked as its exam's reference, among `references` or `rows`."""
    labels = list(dict.fromkeys([*by, *(name for name in TASKS if name in source.columns)]))
    found: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for row in rows:
        exam = (source.documents.exam(row), row["metric"]) if source.documents else row.get("documents_key")
        found[repr([row[name] for name in labels]), exam].append(row)
    marked = defaultdict(list)
    for row in rows if references is None else references:
        if row.get("reference") is True:
            marked[source.exam(row), row.get("metric")].append(row)
    alike = Counter(shared for shared, _ in found)
    groups = []
    for key, own in found.items():
        own.sort(key=_precedence)
        first = own[0]
        group = Group({name: first[name] for name in labels}, own, x, y)
        group.references = marked[source.exam(first), first.get("metric")]
        if alike[key[0]] > 1:
            telling = [name for name in (*source.swept, "n_docs", "metric") if name in first]
            same = [name for name in telling if len({repr(row[name]) for row in own}) == 1]
            others = [other[0] for (shared, _), other in found.items() if shared == key[0]]
            differing = [name for name in same if len({repr(row[name]) for row in others}) > 1]
            group.labels |= {name: first.get(name) for name in differing or ["documents_key"]}
        is_score = y in ("score", first.get("metric"))
        group.x_sign = -1 if x in costs else 1
        group.y_sign = -1 if y in costs else direction(first) if is_score else 1
        if source.documents:
            is_share = all(abs(row[y]) <= 1 for row in own)
            group.scale = None if is_score else 1 if is_share else 100
        groups.append(group)
    return sorted(groups, key=lambda group: list(map(natural, group.labels.values())))


def _precedence(row: Row) -> tuple[Any, ...]:
    """Breaks ties: the reference, then a case that ran, then one that is equivalent to it."""
    return row.get("reference") is not True, bool(row.get("same_as")), row.get("config") or repr(list(row.values()))


def caveats(source: Source, group: Group) -> list[str]:
    """What a reader should know before trusting a ranking of this group."""
    found = []
    if source.documents:
        asked = defaultdict(set)
        for row in group.rows:
            asked[source.model(row)].add(row["documents_key"])
        # Models differ in their templates and special tokens as a matter of course.
        if any(len(keys) > 1 for keys in asked.values()):
            found.append(f"the cases of {group.title} have the same documents, but not the same prompts or scorer.")
    if group.x.endswith("_s") and len(devices := {str(row.get("device_model")) for row in group.rows}) > 1:
        found.append(f"{group.x} was measured on different hardware: {', '.join(sorted(devices))}.")
    if cut := [source.name(row) for row in group.front() if is_truncated(row)]:
        found.append(f"most answers were truncated in {some(cut)}, on the front. Check max_tokens and max_nfe.")
    for name in _SEEDS:
        if len({row.get(name) for row in group.rows} - {None}) > 1:
            found.append(f"cases that differ only in {name} are rivals here, so luck can win. Use --mean-over {name}.")
    return found
