"""Comparing the tree's answer to a request with that of Diffulex's own loop, forward by forward."""

import itertools
from collections import defaultdict

import torch

from raybench.engines.decoding.walk import Decision, Outcome
from raybench.engines.diffulex.executor import DiffulexConventions
from raybench.engines.diffulex.loop import Acceptance, Flight

_ROUNDING_STEPS = 8
"""A logit between 16 and 32 is rounded by 16 times the dtype's precision, which moves a confidence by a quarter of
that. This allows for two such roundings."""
_LEAST_TOLERANCE = 1e-4
"""In float32 the errors of long sums outweigh a single rounding."""


class Disagreement(Exception):
    """The two parted in a way that rounding does not explain."""


def tolerance_of(conventions: DiffulexConventions) -> float:
    """How far rounding can move a confidence. On an accelerator Diffulex attends in bfloat16, whatever the model."""
    dtype = conventions.dtype if conventions.device.type == "cpu" else torch.bfloat16
    return max(_ROUNDING_STEPS * torch.finfo(dtype).eps, _LEAST_TOLERANCE)


def parted_by_rounding(ours: Outcome, theirs: Flight, *, threshold: float, tolerance: float) -> bool:
    """False if the two made the same decisions throughout. Raises `Disagreement`. Our scores must have margins."""
    their_forwards: dict[int, dict[int, Acceptance]] = defaultdict(dict)
    for position, acceptance in theirs.accepted.items():
        their_forwards[acceptance.forward][position] = acceptance
    our_forwards = {forward: list(own) for forward, own in itertools.groupby(ours.decisions, lambda d: d.forward)}
    for forward in range(1, min(ours.nfe, theirs.nfe) + 1):
        decisions, accepted = our_forwards.get(forward, []), their_forwards[forward]
        if unknown := accepted.keys() - {position for decision in decisions for position in decision.node.masks}:
            raise Disagreement(f"at forward {forward} only the loop had position {min(unknown)} open")
        differences = [_differs(decision, accepted, threshold, tolerance) for decision in decisions]
        if any(differences):
            return True
    for name in ("nfe", "finish_reason", "output_ids"):
        if getattr(ours, name) != getattr(theirs, name):
            raise Disagreement(f"they accepted the same tokens, and yet their {name} differs")
    return False


def _differs(decision: Decision, accepted: dict[int, Acceptance], threshold: float, tolerance: float) -> bool:
    """Whether the loop decided otherwise for this block. Raises `Disagreement` unless each difference was close."""
    node, scores = decision.node, decision.node.scores
    assert scores is not None and scores.margin is not None
    best = max(scores.confidence)
    may_both_force = best <= threshold + tolerance and decision.accepted and not accepted.keys().isdisjoint(node.masks)
    differs = False
    for index, position in enumerate(node.masks):
        token, confidence, theirs = scores.token[index], scores.confidence[index], accepted.get(position)
        is_ours = index in decision.accepted
        if (token if is_ours else None) == (theirs.token if theirs else None):
            continue
        differs = True
        is_close = theirs is None or abs(theirs.confidence - confidence) <= tolerance
        if theirs and theirs.token != token:
            is_close &= scores.margin[index] <= 2 * tolerance
        if is_ours != bool(theirs):
            is_rival = bool(may_both_force) and best - confidence <= 2 * tolerance
            is_close &= abs(confidence - threshold) <= tolerance or is_rival
        if not is_close:
            loop = f"token {theirs.token} at {theirs.confidence:.4f}" if theirs else "nothing"
            raise Disagreement(
                f"at forward {decision.forward}, position {position}, the loop accepted {loop}, and the tree "
                f"{'accepted' if is_ours else 'left'} token {token} at {confidence:.4f}"
            )
    return differs
