"""What the sections of a report draw on: the store's rows, and a panel for each group of them."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from raybench.analysis import means, ranking
from raybench.analysis.answers import Goal
from raybench.analysis.groups import Group, split
from raybench.analysis.source import RANKED, Source, store_source
from raybench.config import targets
from raybench.config.fields import is_number
from raybench.errors import ConfigError
from raybench.report.panels import SPEEDS, Panel, make_panels
from raybench.store.results import Results

log = logging.getLogger(__name__)


@dataclass
class Contents:
    results: Results
    source: Source
    panels: list[Panel]


def gather(results: Results, goal: Goal, tables: Sequence[str]) -> Contents:
    source = store_source(results)
    source.rows = ranking.distinct(source, source.rows)
    groups = _groups(source)
    ranked = [row for group in groups for row in group.rows]
    unfinished = [row for row in source.rows if row["status"] not in RANKED and is_number(row["score"])]
    panels = make_panels(source, groups, goal, tables)
    for panel in panels:
        task, metric = panel.group.rows[0]["task"], panel.group.rows[0]["metric"]
        keys = {row["documents_key"] for row in panel.group.rows}
        panel.related = [row for row in ranked if (row["task"], row["metric"]) == (task, metric)]
        panel.unfinished = [row for row in unfinished if row["task"] == task and row["documents_key"] in keys]
    return Contents(results, source, panels)


def _groups(source: Source) -> list[Group]:
    """Those of each task, and then those of the mean over the tasks. There are none until a case has finished."""
    x = source.first_of(SPEEDS) or "tpf"
    done = [row for row in source.rows if row["status"] in RANKED and is_number(row["score"]) and is_number(row[x])]
    unscaled = {row["task"]: row["score"] for row in done if row["score_scale"] is None}
    for task, score in unscaled.items():
        log.warning(f"{targets.unknown_scale(task, score)} Until then it is only in the table of cases.")
    done = [row for row in done if row["task"] not in unscaled]
    groups = split(source, done, x, "score")
    if len({row["task"] for row in done if not row["members"]}) > 1:
        with contextlib.suppress(ConfigError):  # scores that point different ways have no mean
            groups += split(source, means.over_tasks(source, done, x, "score"), x, "score")
    for group in groups:
        group.clocks = source.clocks
    return groups
