"""The requests that go through the tree of blocks, and the audit that they wait for."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raybench.engines.decoding import acceptance
from raybench.engines.decoding.block_walk import BlockWalk
from raybench.engines.decoding.decoder import Decoder
from raybench.engines.decoding.policy import Policy
from raybench.engines.decoding.replica import Finished
from raybench.engines.decoding.walk import Outcome, Walk
from raybench.engines.diffulex import audit, claims, ranks
from raybench.engines.diffulex.executor import DiffulexExecutor
from raybench.engines.diffulex.loop import Loop
from raybench.engines.protocol import Audit, Request

_AUDITED_REQUESTS = 3


class Sharing:
    def __init__(self, diffulex: Any, loop: Loop) -> None:
        self.audit: Audit | None = None
        self._diffulex = diffulex
        self._loop = loop
        self._max_length: int = diffulex.config.max_model_len
        self._executor = DiffulexExecutor(diffulex)
        self.decoder = Decoder(self._executor)
        self._auditing: Iterator[bool] | None = None

    @property
    def is_auditing(self) -> bool:
        """The loop belongs to the audit meanwhile."""
        return self._auditing is not None

    @property
    def has_given_up(self) -> bool:
        return self.audit is not None and self.audit.fallback is not None

    def submit(self, request: Request, prompt_ids: list[int]) -> None:
        settings = request.settings
        policy = Policy.of(request, self._executor.conventions, fixed_threshold=settings["model_name"] == "sdar")
        self.decoder.submit(self._walk(request, prompt_ids, policy))

    def step(self) -> list[Finished]:
        """Call while the loop has no other work. Once this has given up, `abandon` has the unfinished walks."""
        if self.audit is None:
            self._auditing = self._auditing or self._audit_steps()
            if not next(self._auditing, False):
                self._auditing = None
            return []
        return self._guarded_step(self.decoder)

    def abandon(self) -> list[Walk]:
        walks = list(self.decoder.unfinished)
        self.decoder.unfinished.clear()
        return walks

    def _walk(self, request: Request, prompt_ids: list[int], policy: Policy) -> Walk:
        conventions, shares = self._executor.conventions, claims.shares_forwards(request.settings)
        return BlockWalk(request, prompt_ids, policy, conventions, shares=shares, max_length=self._max_length)

    def _guarded_step(self, decoder: Decoder) -> list[Finished]:
        try:
            return decoder.step()
        except Exception as error:
            ranks.check_alive(self._diffulex, patience_s=1)  # with a dead rank the loop cannot go on either
            self.audit = replace(self.audit or Audit(0), fallback=f"the tree raised {type(error).__name__}: {error}")
            return []

    def _audit_steps(self) -> Iterator[bool]:
        """Run a few of the waiting requests both ways, one forward at a time. Ends with `audit` set."""
        waiting = list(self.decoder.unfinished)
        decoder = Decoder(self._executor)
        for chosen in random.Random(0).sample(waiting, min(_AUDITED_REQUESTS, len(waiting))):
            # Whatever the case's own rule is, the loop knows only this one.
            rule = acceptance.Threshold(chosen.policy.threshold)
            rule.measures.add("margin")
            decoder.submit(self._walk(chosen.request, list(chosen.prompt), replace(chosen.policy, rule=rule)))
        outcomes: dict[Walk, Outcome] = {}
        while decoder.unfinished:
            outcomes |= {walk: own for walk, own in self._guarded_step(decoder) if isinstance(own, Outcome)}
            if self.has_given_up:
                return
            yield True
        flights = {walk: self._loop.submit(walk.request, list(walk.prompt)) for walk in outcomes}
        while self._loop.is_busy:
            self._loop.step()
            yield True
        compared = [walk for walk, flight in flights.items() if flight.error is None]
        tolerance, rounding = audit.tolerance_of(self._executor.conventions), 0
        try:
            for walk in compared:
                ours, theirs, threshold = outcomes[walk], flights[walk], walk.policy.threshold
                rounding += audit.parted_by_rounding(ours, theirs, threshold=threshold, tolerance=tolerance)
        except audit.Disagreement as error:
            self.audit = Audit(len(compared), rounding, f"the tree and Diffulex's loop disagree: {error}")
        else:
            self.audit = Audit(len(compared), rounding)
