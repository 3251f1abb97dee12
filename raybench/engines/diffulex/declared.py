"""An engine for a changed Diffulex, whose user says that some fields can change without a restart."""

import gc
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from raybench.config.settings import Settings
from raybench.engines.diffulex.engine import DiffulexEngine
from raybench.engines.protocol import Audit, Engine, Request, Stats
from raybench.records import Answer

_TRIAL_REQUESTS = 2
Values = tuple[Any, ...]
"""One for each declared field."""


class DeclaredEngine(Engine):
    """A field is trusted once a change of it has given the answers of a fresh engine, and other answers than before.

    Until then, and for good if a trial fails, Diffulex is started again for each change. Fields change only between
    requests, since a fork may read them at any step.
    """

    def __init__(self, start: Callable[[Settings], DiffulexEngine], settings: Settings, names: list[str]) -> None:
        self._start = start
        self._settings = settings
        self._names = names
        self._engine: DiffulexEngine | None = start(settings)
        self._started_with = self._current = self._values(settings)
        self._trusted: set[str] = set()
        self._audit = Audit(0)
        self._waiting: dict[Values, list[Request]] = {}
        self._unanswered = self._earlier_forwards = 0
        self._switching: Iterator[bool] = iter(())

    def submit(self, request: Request) -> None:
        self._waiting.setdefault(self._values(request.settings), []).append(request)

    def step(self) -> list[Answer]:
        if next(self._switching, False):
            return []
        assert self._engine is not None
        for request in self._waiting.pop(self._current, ()):
            self._engine.submit(request)
            self._unanswered += 1
        if not self._unanswered:
            self._switching = self._switch(min(self._waiting, key=lambda values: len(self._untried(values))))
            return []
        answers = self._engine.step()
        self._unanswered -= len(answers)
        return answers

    def _values(self, settings: Settings) -> Values:
        return tuple(settings.get(name) for name in self._names)

    def _untried(self, values: Values) -> list[str]:
        changes = zip(self._names, values, self._started_with, strict=True)
        return [name for name, new, old in changes if new != old and name not in self._trusted]

    def _switch(self, values: Values) -> Iterator[bool]:
        untried = self._untried(values)
        if self._audit.fallback or len(untried) > 1:
            self._restart(values)
        elif untried:
            yield from self._trial(untried[0], values)
        else:
            self._change(values)
        yield True

    def _trial(self, name: str, values: Values) -> Iterator[bool]:
        requests, index = self._waiting[values][:_TRIAL_REQUESTS], self._names.index(name)
        self._change((*values[:index], self._started_with[index], *values[index + 1 :]))
        before = yield from self._alone(requests)
        self._change(values)
        live = yield from self._alone(requests)
        self._restart(values)
        fresh = yield from self._alone(requests)
        failure = None
        if live != fresh:
            failure = (
                f"{name}={values[index]} gave other answers on the running Diffulex than on a fresh one, so it is "
                "started again for each change. Remove it from backend_args.live_fields"
            )
        elif before != fresh:
            self._trusted.add(name)
        self._audit = Audit(self._audit.requests + len(requests), fallback=failure)

    def _alone(self, requests: list[Request]) -> Generator[bool, None, list[Any]]:
        """With no batch mates, rounding is the same on both engines."""
        assert self._engine is not None
        results = []
        for request in requests:
            self._engine.submit(request)
            while not (answers := self._engine.step()):
                yield True
            results.append((answers[0].output_ids, answers[0].nfe, answers[0].finish_reason))
        return results

    def _settings_with(self, values: Values) -> Settings:
        settings = self._settings | dict(zip(self._names, values, strict=True))
        return Settings({name: value for name, value in settings.items() if value is not None})

    def _change(self, values: Values) -> None:
        assert self._engine is not None
        self._engine.reconfigure(self._settings_with(values), self._names)
        self._current = values

    def _restart(self, values: Values) -> None:
        self._earlier_forwards = self.stats().forwards or 0
        self.close()
        gc.unfreeze()  # the old model must really go
        gc.collect()
        torch.cuda.empty_cache()
        self._engine = self._start(self._settings_with(values))
        self._started_with = self._current = values

    def check(self) -> None:
        engine = self._engine
        try:
            if engine is not None:
                engine.check()
        except RuntimeError:
            if engine is self._engine:  # else its ranks have just been ended for a restart
                raise

    def stats(self) -> Stats:
        forwards = self._engine.stats().forwards if self._engine else 0
        return Stats(forwards=self._earlier_forwards + (forwards or 0), audit=self._audit)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()
