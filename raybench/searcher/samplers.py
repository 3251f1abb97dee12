"""Where proposals come from: Optuna by ask and tell, a Ray Tune searcher, or a walk through a small space."""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from raybench.config.points import flatten
from raybench.config.yaml_reader import located
from raybench.errors import ConfigError, suggest
from raybench.searcher.settings import Search
from raybench.searcher.space import Domain

BATCH = 16
"""How many new runs are proposed before any is told. Fixed, so that proposals do not depend on the engines."""
METRICS = ("objective", "score", "tpf")
"""What a Tune searcher is told."""


class Trial(NamedTuple):
    ticket: Any
    config: dict[str, Any]


class Result(NamedTuple):
    """The estimates for a proposal. `objective` is to be maximised, whatever the question."""

    objective: float
    score: float
    tpf: float
    points: float
    """The score, turned so that higher is better."""


class Sampler(Protocol):
    names: list[str]
    """The keys of its proposals."""
    learns: bool

    def ask(self) -> Trial | None:
        """None if it has nothing more, or must be told something first."""

    def tell(self, trial: Trial, result: Result | None) -> None:
        """None for a proposal that was refused or failed."""


def sampler_for(search: Search) -> Sampler:
    domains = search.domains
    if not isinstance(search.sampler, str):
        return TuneSampler(search.sampler, domains, search.section.at("sampler"))
    size = math.prod(math.inf if domain.steps is None else len(domain.steps) for domain in domains)
    if size * (1 if search.samples_grid else search.grid_size) <= search.trials:
        return Exhaustive(domains)
    return OptunaSampler(search.sampler, domains, search.options.seed, for_front=search.options.front)


class Exhaustive:
    learns = False

    def __init__(self, domains: Sequence[Domain]) -> None:
        self.names = [domain.name for domain in domains]
        self._rows = itertools.product(*([domain.value(step) for step in domain.steps or ()] for domain in domains))

    def ask(self) -> Trial | None:
        row = next(self._rows, None)
        return None if row is None else Trial(None, dict(zip(self.names, row, strict=True)))

    def tell(self, trial: Trial, result: Result | None) -> None:
        """Every point is tried anyway."""


class OptunaSampler:
    def __init__(self, name: str, domains: Sequence[Domain], seed: int, *, for_front: bool) -> None:
        import optuna

        self.names = [domain.name for domain in domains]
        self.learns = name != "random"
        self._domains = domains
        self._distributions = {domain.name: domain.for_optuna() for domain in domains}
        self._for_front = for_front
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore"):
                sampler = {
                    "random": lambda: optuna.samplers.RandomSampler(seed),
                    "tpe": lambda: optuna.samplers.TPESampler(seed=seed, constant_liar=True),
                    "nsga2": lambda: optuna.samplers.NSGAIISampler(seed=seed, population_size=BATCH),
                }[name]()
            self._study = optuna.create_study(sampler=sampler, directions=["maximize"] * (1 + for_front))
        finally:
            optuna.logging.set_verbosity(verbosity)

    def ask(self) -> Trial:
        trial = self._study.ask(self._distributions)
        return Trial(trial, {domain.name: domain.value(trial.params[domain.name]) for domain in self._domains})

    def tell(self, trial: Trial, result: Result | None) -> None:
        from optuna.trial import TrialState

        if result is None:
            self._study.tell(trial.ticket, state=TrialState.FAIL)
        else:
            self._study.tell(trial.ticket, [result.points, result.tpf] if self._for_front else result.objective)


class TuneSampler:
    learns = True

    def __init__(self, searcher: Any, domains: Sequence[Domain], place: str) -> None:
        metric, mode = getattr(searcher, "metric", None), getattr(searcher, "mode", None)
        for name in [metric] if isinstance(metric, str) else metric or ():
            if name not in (*METRICS, "_metric"):
                raise ConfigError(f"{place}: a search reports no {name!r} to its searcher. {suggest(name, METRICS)}")
        space = {domain.name: domain.for_tune() for domain in domains}
        searcher.set_search_properties(metric or "objective", mode or "max", space)
        self._searcher = searcher
        self._numbers = itertools.count()
        self._is_finished = False
        # A searcher may have a space of its own, and only a proposal shows its fields.
        self._first = self._suggest()
        if self._first is None:
            raise ConfigError(f"{place}: the searcher suggests nothing. Give it a space, and use a new one each time.")
        extra = {key: value for key, value in self._first.config.items() if key not in space}
        self.names = [*space, *(name for name, _, _ in flatten(located(extra, place)))]

    def _suggest(self) -> Trial | None:
        ticket = f"{next(self._numbers):05d}"
        config = None if self._is_finished else self._searcher.suggest(ticket)
        self._is_finished |= config == "FINISHED"
        return None if config is None or self._is_finished else Trial(ticket, config)

    def ask(self) -> Trial | None:
        first, self._first = self._first, None
        return first or self._suggest()

    def tell(self, trial: Trial, result: Result | None) -> None:
        if result is None:
            self._searcher.on_trial_complete(trial.ticket, error=True)
        else:
            told = {name: getattr(result, name) for name in METRICS} | {"_metric": result.objective}
            self._searcher.on_trial_complete(trial.ticket, told | {"config": trial.config, "training_iteration": 1})
