"""Telling rounding from a fault, where two runs of one request gave different answers."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raybench.engines.decoding.scores import Scores

_ROUNDING_STEPS = 8
"""A logit between 16 and 32 is rounded by 16 times the dtype's precision, which moves a confidence by a quarter of
that. This allows for two such roundings."""
LEAST_TOLERANCE = 1e-4
"""In float32 the errors of long sums outweigh a single rounding."""
_TRACE_PRECISION = 2**-11
"""A stored confidence is no finer."""


def tolerance_for(precision: float) -> float:
    """How far rounding can move a confidence, in a dtype whose steps at 1 are this wide."""
    return max(_ROUNDING_STEPS * precision, LEAST_TOLERANCE)


class Disagreement(Exception):
    """The two parted in a way that rounding does not explain."""


class Acceptance(NamedTuple):
    forward: int
    token: int
    confidence: float


@dataclass(frozen=True, kw_only=True)
class Run:
    """What is known of one run of a request."""

    output_ids: list[int]
    nfe: int
    finish_reason: str | None
    accepted: dict[int, Acceptance]
    """By place in the answer."""
    is_cut: bool = False
    """Whether `accepted` leaves out what came after the end of `output_ids`, as a stored trace does."""


class Weighing(NamedTuple):
    """What one forward made of one block's masks."""

    forward: int
    places: Sequence[int]
    """In the answer."""
    scores: Scores
    """With margins."""
    accepted: Sequence[int]
    """Indices into the two."""


@dataclass(frozen=True, kw_only=True)
class Account:
    """A walk's answer with every score that led to it, against which another run of the request can be held."""

    output_ids: list[int]
    nfe: int
    finish_reason: str
    choices: list[Weighing]
    threshold: float | None
    """None for any other rule."""
    tolerance: float

    def parted_by_rounding(self, other: Run) -> bool:
        """False if the two made the same decisions throughout. Raises `Disagreement`."""
        theirs: dict[int, dict[int, Acceptance]] = defaultdict(dict)
        for place, acceptance in other.accepted.items():
            theirs[acceptance.forward][place] = acceptance
        ours = {forward: list(group) for forward, group in itertools.groupby(self.choices, lambda c: c.forward)}
        may_have_parted = False
        for forward in range(1, min(self.nfe, other.nfe) + 1):
            choices, accepted = ours.get(forward, []), theirs[forward]
            may_have_parted = may_have_parted or any(self._may_differ_unseen(choice, other) for choice in choices)
            try:
                if self._differs(forward, choices, accepted, other):
                    return True
            except Disagreement:
                if may_have_parted:
                    return True
                raise
        for name in ("nfe", "finish_reason", "output_ids"):
            if getattr(self, name) != getattr(other, name):
                if may_have_parted:
                    return True
                raise Disagreement(f"they accepted the same tokens, and yet their {name} differs")
        return False

    def _differs(self, forward: int, choices: list[Weighing], accepted: dict[int, Acceptance], other: Run) -> bool:
        """Whether the other run decided otherwise at this forward. Raises unless each difference was close."""
        if unknown := accepted.keys() - {place for choice in choices for place in choice.places}:
            raise Disagreement(f"at forward {forward} only the other run had position {min(unknown)} open")
        differs = False
        for choice in choices:
            for index, place in enumerate(choice.places):
                token, theirs = choice.scores.token[index], accepted.get(place)
                is_ours, is_unseen = index in choice.accepted, other.is_cut and place >= len(other.output_ids)
                if is_unseen or (token if is_ours else None) == (theirs.token if theirs else None):
                    continue
                if not self._is_close(choice, index, accepted, other):
                    took = f"token {theirs.token} at {theirs.confidence:.4f}" if theirs else "nothing"
                    raise Disagreement(
                        f"at forward {forward}, position {place}, the tree {'accepted' if is_ours else 'left'} token "
                        f"{token} at {choice.scores.confidence[index]:.4f}, and the other run accepted {took}"
                    )
                differs = True
        return differs

    def _is_close(self, choice: Weighing, index: int, accepted: dict[int, Acceptance], other: Run) -> bool:
        theirs = accepted.get(choice.places[index])
        if theirs and abs(theirs.confidence - choice.scores.confidence[index]) > self._slack(other):
            return False
        if theirs and theirs.token != choice.scores.token[index] and not self._has_rival_token(choice, index):
            return False
        if (index in choice.accepted) == bool(theirs):
            return True
        if self.threshold is None:
            # Nobody knows where a rule's edges lie. But from equal scores it must make equal decisions.
            return _TRACE_PRECISION < self._drift(other, choice.forward) <= self._slack(other)
        may_have_forced = not accepted.keys().isdisjoint(choice.places) or (
            other.is_cut and choice.places[-1] >= len(other.output_ids)
        )
        return self._is_on_the_edge(choice, index) or (may_have_forced and self._has_rival_mask(choice, index))

    def _may_differ_unseen(self, choice: Weighing, other: Run) -> bool:
        """Whether a decision was close at the other run's end token, or after the ends of both answers."""
        end, both_ends = len(other.output_ids), max(len(self.output_ids), len(other.output_ids))
        unseen = [index for index, place in enumerate(choice.places) if place == end or place >= both_ends]
        return other.is_cut and any(
            self._is_on_the_edge(choice, index)
            or self._has_rival_mask(choice, index)
            or (index in choice.accepted and self._has_rival_token(choice, index))
            for index in unseen
        )

    def _is_on_the_edge(self, choice: Weighing, index: int) -> bool:
        return self.threshold is not None and abs(choice.scores.confidence[index] - self.threshold) <= self.tolerance

    def _has_rival_token(self, choice: Weighing, index: int) -> bool:
        assert choice.scores.margin is not None
        return choice.scores.margin[index] <= 2 * self.tolerance

    def _has_rival_mask(self, choice: Weighing, index: int) -> bool:
        """Whether this is one of several masks that could be the one that is forced when none passes."""
        confidences = choice.scores.confidence
        best = max(confidences)
        if self.threshold is None or not choice.accepted or best > self.threshold + self.tolerance:
            return False
        rivals = [number for number, confidence in enumerate(confidences) if best - confidence <= 2 * self.tolerance]
        return index in rivals and len(rivals) > 1

    def _slack(self, other: Run) -> float:
        return self.tolerance + (_TRACE_PRECISION if other.is_cut else 0.0)

    def _drift(self, other: Run, forward: int) -> float:
        """The largest difference between the two runs' confidences up to this forward."""
        gaps = [
            abs(other.accepted[place].confidence - confidence)
            for choice in self.choices
            for place, confidence in zip(choice.places, choice.scores.confidence, strict=True)
            if place in other.accepted and other.accepted[place].forward == choice.forward <= forward
        ]
        return max(gaps, default=0.0)
