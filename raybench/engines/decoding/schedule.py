"""The rule `schedule`: as many tokens in each forward as LLaDA's or Dream's own sampler takes."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from raybench.config import strategies
from raybench.config.schema import Count
from raybench.config.settings import Settings
from raybench.engines.decoding.acceptance import Rule, Sureness, Verdict
from raybench.engines.decoding.block import LacksMeasure
from raybench.engines.decoding.families import family_of
from raybench.engines.decoding.history import History
from raybench.engines.decoding.scores import Scores

SCHEDULE = "schedule"
PARAMETERS = {"steps": Count, "by": Sureness}
_DREAMS_LAST_TIME = np.float32(0.001)


class Schedule(Rule):
    """Takes the surest masks. How many is known before any forward has run."""

    def __init__(self, quotas: tuple[tuple[int, ...], ...], by: Sureness) -> None:
        super().__init__()
        self.forwards = [len(of_block) for of_block in quotas]
        """For each block."""
        self._quotas = [quota for of_block in quotas for quota in of_block]
        self._by = by
        if by != "confidence":
            self.measures.add(by)

    def choose(self, scores: Scores, masks: Sequence[int], places: range, history: History) -> Verdict:
        values = getattr(scores, self._by)
        if values is None:
            raise LacksMeasure(self._by)
        order = sorted(range(len(values)), key=values.__getitem__, reverse=self._by != "entropy")
        return Verdict(sorted(order[: self._quotas[history.forward - 1]]), is_personal=True)


def block_sizes(settings: Settings) -> list[int]:
    """Those of a canvas. Only the last can be short."""
    length, size = settings["max_tokens"], settings["block_size"]
    return [min(size, length - start) for start in range(0, length, size)]


def fills_first_position_alone(settings: Settings) -> bool:
    """With a cache, no later forward of a block has the row from which a shifted model predicts its first token."""
    return family_of(settings).is_shifted and settings["decoding_strategy"] != strategies.FULL


def total_steps(settings: Settings) -> int:
    return int(settings.get("rule_args.steps") or settings["max_tokens"])


def schedule_of(settings: Settings) -> Schedule:
    sizes, total = block_sizes(settings), total_steps(settings)
    steps = sizes if total == settings["max_tokens"] else [total // len(sizes)] * len(sizes)
    if family_of(settings).canvas_sampler == "dream":
        is_first_alone = fills_first_position_alone(settings)
        quotas = tuple(dream_quotas(*block, is_first_alone) for block in zip(sizes, steps, strict=True))
    else:
        quotas = tuple(map(_llada_quotas, sizes, steps))
    return _schedule(quotas, settings.get("rule_args.by") or "confidence")


_schedule = cache(Schedule)


def _llada_quotas(masks: int, steps: int) -> tuple[int, ...]:
    return tuple(masks // steps + (step < masks % steps) for step in range(min(steps, masks)))


@cache
def dream_quotas(masks: int, steps: int, is_first_alone: bool) -> tuple[int, ...]:
    """A step may take none. The arithmetic is float32, in which Dream's own code rounds these down."""
    quotas = [1] if is_first_alone else []
    left = masks - len(quotas)
    while left:
        step = len(quotas)
        share = 1 - _time(step + 1, steps) / _time(step, steps) if step < steps - 1 else np.float32(1)
        quotas.append(int(np.float32(left) * share))
        left -= quotas[-1]
    return tuple(quotas)


def _time(step: int, steps: int) -> np.float32:
    """`torch.linspace(1, 0.001, steps + 1)[step]`, which counts from the nearer end."""
    stride = float((_DREAMS_LAST_TIME - 1) / np.float32(steps))
    is_early = step < (steps + 1) // 2
    return np.float32(1 + stride * step if is_early else float(_DREAMS_LAST_TIME) - stride * (steps - step))
