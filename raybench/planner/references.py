"""Marking the reference of each model, task and question."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from raybench.config import fields
from raybench.config.points import Point
from raybench.config.references import OF_THE_DOCUMENTS, Model, owners, questions
from raybench.config.sweep import Sweep
from raybench.errors import ConfigError
from raybench.planner.case import Case

_NAMED = 5


def mark(sweep: Sweep, reference: Point, cases: Collection[Case], matches: Callable[[Case], bool]) -> Iterator[str]:
    """Set `is_reference`, and give the notices."""
    swept = [name for name in sweep.swept if name not in (*reference.values, "dataset_name", "label")]
    of_task = [name for name in sweep.swept if name.partition(".")[0] in OF_THE_DOCUMENTS]
    of_task += questions(swept, ((Model.of(case.settings), case.settings.get) for case in cases))
    rivals: dict[str, list[Case]] = defaultdict(list)
    matched = set(filter(matches, cases))
    owner = owners(reference.values, ((Model.of(case.settings), case.settings) for case in matched))
    for case in cases:
        task = ", ".join([case.task, *(f"{name}={case.settings.get(name)}" for name in of_task)])
        task += f" of {case.ref.spec.name}" if case.ref.spec.name != case.task else ""
        model = str(owner(Model.of(case.settings)))
        rivals[f"{model} on {task}" if model else task] += [case] if case in matched else []
    if not any(rivals.values()):
        raise ConfigError(f"{reference.place}: the reference matches no case. Add it under `include` as well.")
    common = {name: sweep.common.values.get(name, fields.DEFAULTS.get(name)) for name in swept}
    for matching in rivals.values():
        chosen = _plainest(matching, common)
        if len({case.same_as or case.case_id for case in chosen}) > 1:
            yield f"{reference.place}: several cases match the reference, so the best of them is used."
        for case in chosen:
            case.is_reference = True
    if lacking := [name for name, matching in rivals.items() if not matching]:
        more = f" and {len(lacking) - _NAMED:,} more" if len(lacking) > _NAMED else ""
        yield (
            f"{reference.place}: there is no reference for {'; '.join(lacking[:_NAMED])}{more}, so the best score "
            "will stand in. Add a case that matches it to `grid` or `include`."
        )


def _plainest(matching: list[Case], common: dict[str, Any]) -> list[Case]:
    """Those that leave what they differ in as `engine` and `eval` have it, or else all."""
    differing = [name for name in common if len({repr(case.settings.get(name)) for case in matching}) > 1]
    return [case for case in matching if all(case.settings.get(name) == common[name] for name in differing)] or matching
