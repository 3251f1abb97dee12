"""Ray Tune's ASHA and Optuna's TPE with a pruner, given every help that fits their interfaces.

Both see the documents in the search's order and have the whole reference, so their objective is a paired one. They
answer with the fastest finished case that qualifies, and keep part of the budget back to finish promising ones.
`python -m benchmarks.search.baselines` ranks their settings on seeds that the benchmark does not use.
"""

import itertools
import json
import math
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace

import numpy as np

from benchmarks.search.replay import Replay, search
from benchmarks.search.tables import SHAPES, make_table
from raybench.analysis.front import is_within


@dataclass(frozen=True)
class Setup:
    grace: int
    reduction: int
    penalty: float
    """What a point below the bar costs, in the logarithm of TPF."""
    benefit: float
    """The standard errors of doubt that a case is given."""
    kept_back: float
    variant: str


ASHA = Setup(4, 3, 0.3, 1.0, 0.4, "random")
TPE = Setup(4, 3, 0.3, 0.0, 0.4, "halving")


class Trials:
    def __init__(self, replay: Replay, budget: float, setup: Setup) -> None:
        self.replay, self.budget, self.setup = replay, budget, setup
        self.seen = np.zeros(replay.cases, int)
        steps = (setup.grace * setup.reduction**power for power in itertools.count())
        self.rungs = [*itertools.takewhile(lambda step: step < replay.documents, steps), replay.documents]
        self.extend(0, replay.documents)
        self._kept_back = setup.kept_back * (budget - replay.cost)

    def extend(self, case: int, length: int, spare: float = 0.0) -> bool:
        """Whether the budget pays for the case's first `length` documents. None is paid for twice."""
        places = range(self.seen[case], max(length, self.seen[case]))
        if places and self.replay.cost + self.replay.cost_of({case: places}) > self.budget - spare:
            return False
        self.replay.fetch({case: places})
        self.seen[case] = places.stop
        return True

    def explore(self, case: int, length: int) -> bool:
        return self.extend(case, length, self._kept_back)

    def speed(self, case: int, length: int) -> float:
        return math.log(self.replay.tokens[case, :length].sum() / self.replay.nfe[case, :length].sum())

    def _difference(self, case: int, length: int) -> tuple[float, float]:
        points = self.replay.points[case, :length] - self.replay.points[0, :length]
        variance = (points.var() + 1e4 / length) * (1 / length - 1 / self.replay.documents)
        return points.mean() + self.replay.within, math.sqrt(variance)

    def objective(self, case: int, length: int) -> float:
        margin, error = self._difference(case, length)
        return self.speed(case, length) + self.setup.penalty * min(0.0, margin + self.setup.benefit * error)

    def answer(self) -> int:
        """Spend the rest, a rung at a time, on the case with the greatest expected gain in speed."""
        replay = self.replay
        estimates = {case: self._estimate(case) for case in np.flatnonzero(self.seen)}
        while True:
            finished = np.flatnonzero(self.seen == replay.documents)
            qualified = [case for case in finished if is_within(replay.score[case], replay.score[0], replay.within)]
            best = max(qualified, key=replay.tpf.__getitem__, default=0)
            gains = {
                case: chance * (speed - math.log(replay.tpf[best]))
                for case, (chance, speed) in estimates.items()
                if self.seen[case] < replay.documents
            }
            case = max(gains, key=gains.__getitem__, default=None)
            if case is None or gains[case] <= 0:
                return int(best)
            if self.extend(case, next(rung for rung in self.rungs if rung > self.seen[case])):
                estimates[case] = self._estimate(case)
            else:
                del estimates[case]

    def _estimate(self, case: int) -> tuple[float, float]:
        margin, error = self._difference(case, self.seen[case])
        return math.erfc(-margin / (error + 1e-9) / math.sqrt(2)) / 2, self.speed(case, self.seen[case])


def asha(replay: Replay, axes: np.ndarray, budget: float, seed: int, setup: Setup = ASHA) -> int:
    from ray.tune.schedulers import ASHAScheduler

    trials = Trials(replay, budget, setup)
    scheduler = ASHAScheduler("documents", "objective", "max", replay.documents, setup.grace, setup.reduction)
    order = np.random.default_rng(seed).permutation(np.arange(1, replay.cases))
    if setup.variant == "fastest first":
        order = order[np.argsort(axes[order, 0], kind="stable")]
    for case in order:
        trial = SimpleNamespace(trial_id=str(case))
        scheduler.on_trial_add(None, trial)
        for length in trials.rungs:
            if not trials.explore(case, length):
                break
            result = {"documents": length, "objective": trials.objective(case, length)}
            if scheduler.on_trial_result(None, trial, result) == scheduler.STOP:
                break
    return trials.answer()


def asha_fastest_first(replay: Replay, axes: np.ndarray, budget: float, seed: int) -> int:
    return asha(replay, axes, budget, seed, replace(ASHA, variant="fastest first"))


def tpe(replay: Replay, axes: np.ndarray, budget: float, seed: int, setup: Setup = TPE) -> int:
    """A proposal stands for the nearest case that has not been tried."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    trials = Trials(replay, budget, setup)
    pruner = {
        "halving": optuna.pruners.SuccessiveHalvingPruner(setup.grace, setup.reduction),
        "median": optuna.pruners.MedianPruner(n_startup_trials=1),
    }[setup.variant]
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    places = (axes - axes.min(axis=0)) / np.ptp(axes, axis=0)
    for _ in range(1, replay.cases):
        trial = study.ask()
        proposal = [trial.suggest_float(f"axis {index}", 0, 1) for index in range(axes.shape[1])]
        case = int(np.where(trials.seen, np.inf, np.abs(places - proposal).sum(axis=1)).argmin())
        for length in trials.rungs:
            if not trials.explore(case, length):
                return trials.answer()
            trial.report(value := trials.objective(case, length), length)
            if length == replay.documents:
                study.tell(trial, value)
            elif trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
    return trials.answer()


def rank_setups(seeds: range = range(1000, 1020)) -> dict[str, list[dict[str, object]]]:
    """One setting at a time, from the present ones."""
    tables = [(make_table(shape, seed), seed) for shape in SHAPES for seed in seeds]
    budgets = [search(Replay(table, seed)).forwards for table, seed in tables]
    options = {"grace": (2, 4, 8, 16), "reduction": (2, 3, 4), "penalty": (0.1, 0.3, 1.0), "benefit": (0.0, 1.0, 2.0)}
    options["kept_back"] = (0.2, 0.4, 0.6)
    ranked = {}
    for method, start, variants in ((asha, ASHA, ("random", "fastest first")), (tpe, TPE, ("halving", "median"))):
        hits: dict[Setup, float] = {}
        best = start
        for name, values in {"variant": variants, **options}.items():
            for setup in {replace(best, **{name: value}) for value in values} - hits.keys():
                found = []
                for (table, seed), budget in zip(tables, budgets, strict=True):
                    replay = Replay(table, seed)
                    found.append(replay.is_hit(method(replay, table.accept_threshold[:, None], budget, seed, setup)))
                hits[setup] = float(np.mean(found))
            best = max(hits, key=hits.__getitem__)
        ranked[method.__name__] = [asdict(s) | {"hits": hits[s]} for s in sorted(hits, key=hits.__getitem__)[::-1]]
    return ranked


if __name__ == "__main__":
    print(json.dumps(rank_setups(), indent=1))
