"""`raybench rm`: choosing the cases to take out of a store, and doing so under its lock."""

import logging
from collections.abc import Callable, Sequence

from raybench.analysis.selection import Condition
from raybench.errors import ConfigError
from raybench.store import removal
from raybench.store.files import Location
from raybench.store.removal import Removal
from raybench.store.results import Results
from raybench.store.writer import locked

log = logging.getLogger(__name__)


def remove(
    store: Location, where: Sequence[str], *, sweep: str | None, agree: Callable[[Removal, Results], None]
) -> Removal | None:
    """Remove the cases that meet all conditions. `agree` is shown what would go, and raises to prevent it.

    Returns None if all there was to do was to finish an earlier removal.
    """
    if not where:
        raise ConfigError("say which cases to remove, as in --where status=failed. `raybench show` takes the same.")
    files = Results(store, sweep=sweep).files  # a folder that is no store must not get a lock
    with locked(files) as lock:
        if earlier := removal.finish(files, lock.run_id):
            log.info(f"finished an earlier removal, of {earlier:,} of the cases.")
        results = Results(store, sweep=sweep)
        case_ids = _matching(results, where)
        if not case_ids and earlier:
            return None
        if not case_ids:
            has_others = len(results.sweeps()) > len(results.sweep_ids)
            hint = ", and --sweep all takes in its other sweeps" if has_others else ""
            raise ConfigError(
                f"{files.label}: no case meets {' and '.join(map(repr, where))}, so nothing is removed. "
                f"`raybench show` lists the cases{hint}."
            )
        planned = Removal(results, case_ids)
        agree(planned, results)
        lock.confirm()  # the question may have stood for days
        planned.carry_out(lock.run_id)
    return planned


def _matching(results: Results, where: Sequence[str]) -> list[str]:
    every = chosen = results.cases()
    for text in where:
        condition = Condition(text, every.column_names, results.files.label)
        if not condition.value:
            raise ConfigError(
                f"{condition} has no value, as when a shell variable is not set, so nothing is removed. Give one."
            )
        if condition.column == "case_id":
            begun = sum(case_id.startswith(condition.value.lower()) for case_id in every["case_id"].to_pylist())
            if begun != 1 and len(condition.apply(every)) > 1:
                raise ConfigError(
                    f"{condition}: {begun:,} ids begin so, where one case is meant, so nothing is removed. "
                    "Give an id as `raybench show` lists it."
                )
        chosen = condition.apply(chosen)
    case_ids: list[str] = chosen["case_id"].to_pylist()
    return case_ids
