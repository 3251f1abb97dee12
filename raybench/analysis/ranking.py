"""From a source and a command's options to groups of points that may be ranked together."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from raybench.analysis import means, timings
from raybench.analysis.groups import Group, split
from raybench.analysis.labels import some
from raybench.analysis.query import Query
from raybench.analysis.rows import UNLIKE_FORWARDS, CaseRow, have_unlike_forwards
from raybench.analysis.selection import Condition, find_column, find_columns, read_conditions
from raybench.analysis.source import SCORES, TASKS, THROUGHPUTS, Source, number_column
from raybench.config import fields
from raybench.config.fields import is_number
from raybench.config.order import natural
from raybench.errors import ConfigError, suggest

_UNFINISHED = ("failed", "partial", "pruned")
_COST = re.compile(r"nfe|rows_asked|rows_per_token|truncated|.*(latency|ttft).*|.*(?<!_per)_(s|ms|bytes)")
_SEEDS = ("seed", "fewshot_seed")
log = logging.getLogger(__name__)


def is_cost(name: str) -> bool:
    """Whether less is better in the column of this name."""
    return bool(_COST.fullmatch(name))


def rank(source: Source, query: Query, *, quietly: bool = False) -> list[Group]:
    """The groups that a query asks for. What is left out or kept apart gets a notice, unless `quietly`."""
    x = number_column(source, query.x, ("tpf", *THROUGHPUTS), "--x")
    clocks = _clocks(source, query)
    # The speeds that `raybench time` measured are of a few cases. All the others still tell what is luck.
    joined = [clock for clock in clocks if timings.concurrency_of(clock)]
    timed = [x] if x in joined else joined if x == timings.CLOCK and x not in source.clocks else []
    x = "tpf" if timed else x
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
    conditions = read_conditions(query.where, source.columns, source.label)
    if query.task is not None:
        source = _of_task(source, query.task)
    # The other conditions choose among the candidates, and do not take their reference away.
    source = _where(source, [c for c in conditions if c.column in (*TASKS, "dataset_name", *repeated)])

    def combined(rows: list[CaseRow], *, quietly: bool) -> list[CaseRow]:
        rows = means.over_repeats(source, rows, repeated, x, y) if repeated else rows
        return means.over_tasks(source, rows, x, y, quietly=quietly) if query.average else rows

    rows = combined(usable(_where(source, conditions), x, y, quietly=quietly), quietly=quietly)
    if not rows:
        raise ConfigError(f"{source.label}: no setting has a result on every task. Leave --average out.")
    everything = combined(usable(source, x, y, quietly=True), quietly=True) if conditions else rows
    groups = split(source, rows, x, y, by, costs, everything)
    for group in groups:
        group.clocks = () if query.x else clocks
    if timed:
        groups = [each for group in groups for each in map(group.by_speed, timed) if each.rows]
        if not groups:
            raise ConfigError(f"{source.label}: none of these cases is timed. Use `raybench time`, or leave --x out.")
    if not quietly:
        _tell_of_groups(source, groups, by)
    return groups


def _clocks(source: Source, query: Query) -> list[str]:
    wanted = list(map(timings.column_at, query.concurrencies))
    if not {*wanted} <= {*source.clocks}:
        known = [str(each) for each in map(timings.concurrency_of, source.clocks) if each]
        raise ConfigError(
            f"{source.label} is not timed at --concurrency {query.concurrency}"
            f"{f', only at {some(known)}' if known else ''}. Give `raybench time` that flag first."
        )
    return wanted or source.clocks


def _of_task(source: Source, task: str) -> Source:
    column = source.task_column or find_column("task", source.columns, source.label)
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
    def count(names: Sequence[str]) -> int:
        return len({repr([group.labels.get(name) for name in names]) for group in groups})

    labels = dict.fromkeys(name for group in groups for name in group.labels)
    apart = [name for name in labels if name not in (*by, "concurrency")]
    if count([*by, *apart]) > count(by):
        has_tasks = any(len({group.labels.get(name) for group in groups}) > 1 for name in TASKS)
        hint = " --average ranks the mean over tasks." if has_tasks else ""
        log.info(f"rows on different tasks or documents are ranked apart, by {', '.join(apart)}.{hint}")
    for caveat in dict.fromkeys(caveat for group in groups for caveat in caveats(source, group)):
        log.warning(caveat)


def usable(source: Source, x: str, y: str, *, quietly: bool = False) -> list[CaseRow]:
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
        fix = (
            "Time it with `raybench time` or `timing: true`"
            if f"no {x}" in left_out and source.documents and x != "tpf"
            else fix
        )
        raise ConfigError(
            f"{source.label} has no finished row with both {y} and {x} ({reasons or 'it is empty'}). "
            f"{fix}, or name other columns with --x and --y."
        )
    if left_out and not quietly:
        log.info(f"{len(source.rows) - len(found):,} of {len(source.rows):,} rows are left out ({reasons}).")
    return distinct(source, found)


def distinct(source: Source, rows: list[CaseRow]) -> list[CaseRow]:
    """Sweeps that reach the same files by other paths have other ids for one case. It counts once."""
    if not source.documents or len({row["sweep"] for row in rows}) < 2:
        return rows
    kept: dict[str, CaseRow] = {}
    for row in rows:
        settings = row.settings.changed()
        given = sorted(item for item in settings.items() if item[0] not in fields.PATHS | fields.INCIDENTAL)
        key = repr([given, *(row[name] for name in ("task", "generation_key", "documents_key", "score"))])
        if key not in kept or row["reference"]:
            kept[key] = row
    return list(kept.values())


def caveats(source: Source, group: Group) -> list[str]:
    """What a reader should know before trusting a ranking of this group."""
    found = []
    if source.documents:
        asked = defaultdict(set)
        for row in group.rows:
            asked[row.model].add(row["documents_key"])
        # Models differ in their templates and special tokens as a matter of course.
        if any(len(keys) > 1 for keys in asked.values()):
            found.append(f"the cases of {group.title} have the same documents, but not the same prompts or scorer.")
    timed = [each for each in map(group.by_speed, group.clocks) if each.rows]
    for each in timed or [group]:
        where = "timed_on" if timings.concurrency_of(each.x) else "device_model" if each.x.endswith("_s") else ""
        if len(devices := {str(row.get(where)) for row in each.rows}) > 1:
            found.append(f"{each.x} was measured on different hardware: {', '.join(sorted(devices))}.")
    if group.x == "tpf" and not timed and have_unlike_forwards([*group.rows, *group.references]):
        found.append(UNLIKE_FORWARDS)
    if cut := [source.name(row) for row in group.front() if row.is_truncated]:
        found.append(f"most answers were truncated in {some(cut)}, on the front. Check max_tokens and max_nfe.")
    for name in _SEEDS:
        if len({row.get(name) for row in group.rows} - {None}) > 1:
            found.append(f"cases that differ only in {name} are rivals here, so luck can win. Use --mean-over {name}.")
    return found
