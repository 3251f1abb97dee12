"""The benchmark's figures."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.search.halves import REAL, halves
from benchmarks.search.other_tables import OTHER_SHAPES, make_other
from benchmarks.search.replay import Replay, search
from benchmarks.search.seeds import FIRST_SEED, means_over_seeds
from benchmarks.search.tables import SHAPES, Table, make_table
from raybench.analysis.belief import believe
from raybench.searcher.race import Race

_BASELINE_SEEDS = range(FIRST_SEED, FIRST_SEED + 25)
_FIRST_SAFE_SEED = 200_000
"""The rules of a safe race were chosen with the results of lower seeds in view."""


def _answer_and_cost(race: Race, replay: Replay) -> tuple[int, dict[str, float]]:
    assert race.standings is not None
    return race.standings.leaders[0], {"cost_share": replay.share, "rounds": len(race.history)}


def _baselines(table: Table, axes: np.ndarray, budget: float, seed: int) -> dict[str, float]:
    from benchmarks.search.baselines import asha, asha_fastest_first, tpe

    row = {}
    for method in (asha, asha_fastest_first, tpe) if seed in _BASELINE_SEEDS else ():
        theirs = Replay(table, seed)
        row[f"{method.__name__}_hits"] = theirs.is_hit(method(theirs, axes, budget, seed))
    return row


def _real(shape: str, seed: int, within: float = 1.0) -> dict[str, float]:
    both = halves(shape, seed, within)
    ours, table = both.seen, both.seen.table
    answer, row = _answer_and_cost(search(ours), ours)
    row |= {"hits": ours.is_hit(answer), **both.judge(answer)}
    ends = ours.cost_of({0: range(ours.documents), answer: range(ours.documents)})
    row["answer_and_reference_share"] = ours.share * ends / ours.cost
    if within == 1:
        row |= _baselines(table, np.array([list(run.values()) for run in table.runs]), ours.cost, seed)
    if within == 1 and seed in _BASELINE_SEEDS:
        unaware = halves(shape, seed).seen
        unaware.is_shared = False
        row["cost_share_if_unaware_of_sharing"] = _answer_and_cost(search(unaware), unaware)[1]["cost_share"]
    return row


def _made_up(shape: str, seed: int) -> dict[str, float]:
    table = (make_table if shape in SHAPES else make_other)(shape, seed)
    ours = Replay(table, seed)
    answer, row = _answer_and_cost(search(ours), ours)
    baselines = _baselines(table, table.accept_threshold[:, None], ours.cost, seed) if shape in SHAPES else {}
    return row | {"hits": ours.is_hit(answer)} | baselines


def _safe(shape: str, seed: int) -> dict[str, float]:
    both = halves(shape, seed)
    ours = both.seen
    race = search(ours, safe=True)
    answer, row = _answer_and_cost(race, ours)
    row |= both.judge(answer)
    if answer:
        assert race.view is not None
        beliefs = {
            "chance_in_the_race": race.view.whole.belief(0, is_reference=True, on_new_documents=True),
            "chance_on_the_whole_table": believe(list(ours.points), np.log(ours.tpf), 0, is_reference=True),
        }
        row |= {name: belief.reaches(-ours.within)[answer] for name, belief in beliefs.items()}
    return row


def run(seeds: int = 100) -> dict[str, Any]:
    return {
        "real": means_over_seeds(_real, REAL, seeds),
        "real_within_3": means_over_seeds(partial(_real, within=3.0), REAL, seeds // 2),
        "made_up": means_over_seeds(_made_up, SHAPES, seeds // 2),
        "other_shapes": means_over_seeds(_made_up, OTHER_SHAPES, seeds // 4),
        "safe": means_over_seeds(_safe, REAL, seeds, _FIRST_SAFE_SEED)
        | means_over_seeds(_safe, SHAPES, 8 * seeds, _FIRST_SAFE_SEED),
    }
