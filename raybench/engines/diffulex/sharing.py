"""The requests that go through the tree of blocks, and the audit that they wait for."""

import random
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from raybench.config.settings import Settings
from raybench.engines.decoding.acceptance import Threshold
from raybench.engines.decoding.decoder import Decoder
from raybench.engines.decoding.policy import Policy
from raybench.engines.decoding.replica import Finished, NotForTheTree
from raybench.engines.decoding.rounding import Account, Disagreement, Run
from raybench.engines.decoding.walk import Outcome, Walk
from raybench.engines.decoding.walks import WALKS
from raybench.engines.diffulex import claims
from raybench.engines.diffulex.executor import DiffulexExecutor
from raybench.engines.diffulex.loop import Loop
from raybench.engines.diffulex.ranks import RankLost, Ranks
from raybench.engines.protocol import Audit, Request
from raybench.errors import RunError

_AUDITED_REQUESTS = 3


class Sharing:
    def __init__(self, diffulex: Any, ranks: Ranks, loop: Loop) -> None:
        self.audit: Audit | None = None
        self.executor = DiffulexExecutor(diffulex, ranks)
        self.decoder = Decoder(self.executor)
        self._loop = loop
        self._config = diffulex.config
        self._unaudited: list[Walk] = []
        self._auditing: Iterator[list[Finished]] | None = None

    @property
    def is_auditing(self) -> bool:
        """The loop belongs to the audit meanwhile."""
        return self._auditing is not None

    @property
    def fallback(self) -> str | None:
        """Why the tree takes no more requests, if it does not."""
        return self.audit.fallback if self.audit else None

    def submit(self, request: Request, prompt_ids: list[int]) -> None:
        walk = self._walk(request, prompt_ids, Policy.of(request, self.executor.conventions))
        if self.audit is None:
            self._unaudited.append(walk)
        else:
            self.decoder.submit(walk)

    def step(self) -> list[Finished]:
        """Call while the loop has no other work."""
        if self.audit is None:
            self._auditing = self._auditing or self._audit_steps()
            finished = next(self._auditing, [])
            if finished or self.audit:
                self._auditing = None
        else:
            finished = self._guarded_step(self.decoder)
        if self.fallback:
            finished += [(walk, NotForTheTree(self.fallback)) for walk in (*self._unaudited, *self.decoder.unfinished)]
            self._unaudited.clear()
            self.decoder.unfinished.clear()
        return finished

    def _walk(self, request: Request, prompt_ids: list[int], policy: Policy) -> Walk:
        config, shares = self._config, claims.shares_forwards(request.settings)
        return WALKS[config.decoding_strategy](
            request, prompt_ids, policy, self.executor.conventions, shares=shares, max_length=config.max_model_len
        )

    def _guarded_step(self, decoder: Decoder) -> list[Finished]:
        try:
            return decoder.step()
        except (RankLost, MemoryError):
            raise  # the loop would fare no better
        except Exception as error:
            reason = f"the tree failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            self.audit = replace(self.audit or Audit(0), fallback=reason)
            return []

    def _audit_steps(self) -> Iterator[list[Finished]]:
        """Run a few of the waiting requests both ways, one forward at a time, until some token has been compared.

        Ends with `audit` set. If no waiting request serves, it yields them all, and later ones are audited anew.
        """
        untried = random.Random(0).sample(self._unaudited, len(self._unaudited))
        unproven: list[Finished] = []
        while untried and self.audit is None:
            chosen, untried = untried[:_AUDITED_REQUESTS], untried[_AUDITED_REQUESTS:]
            unproven += yield from self._compare(chosen)
        if self.audit is None:
            tried = {walk for walk, _ in unproven}
            self._unaudited = [walk for walk in self._unaudited if walk not in tried]
            yield unproven
        elif not self.fallback:
            for walk in self._unaudited:
                self.decoder.submit(walk)
            self._unaudited.clear()

    def _compare(self, walks: list[Walk]) -> Generator[list[Finished], None, list[Finished]]:
        """Sets `audit` if it could compare a token. Else returns what is to become of each walk."""
        decoder, walk_of = Decoder(self.executor), {}
        for walk in walks:
            # Whatever the case's own rule is, the loop knows only this one, and no top_p.
            policy = replace(walk.policy, rule=Threshold(walk.policy.threshold))
            plain = replace(walk.request, settings=Settings(walk.request.settings, top_p=1.0), wants_account=True)
            twin = self._walk(plain, list(walk.prompt), policy)
            walk_of[twin] = walk
            decoder.submit(twin)
        ends: dict[Walk, Outcome | RunError] = {}
        while decoder.unfinished:
            ends.update(self._guarded_step(decoder))
            if self.fallback:
                return []
            yield []
        outcomes = {twin: end for twin, end in ends.items() if isinstance(end, Outcome)}
        flights = {twin: self._loop.submit(twin.request, list(twin.prompt)) for twin in outcomes}
        while self._loop.is_busy:
            self._loop.step()
            yield []
        self._judge([(twin.account(outcomes[twin]), f.run()) for twin, f in flights.items() if f.error is None])
        for twin, flight in flights.items():
            if flight.error is not None:
                ends[twin] = NotForTheTree(f"the audit could not run this request in the loop: {flight.error}")
        # An outcome that is left rests on no score, so it holds for any rule.
        return [(walk_of[twin], end) for twin, end in ends.items()]

    def _judge(self, pairs: list[tuple[Account, Run]]) -> None:
        compared = sum(bool(ours.choices) for ours, _ in pairs)
        try:
            rounding = sum(ours.parted_by_rounding(theirs) for ours, theirs in pairs)
        except Disagreement as error:
            self.audit = Audit(len(pairs), fallback=f"the tree and Diffulex's loop disagree: {error}")
        else:
            self.audit = Audit(compared, rounding) if compared else None
