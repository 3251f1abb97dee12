"""Accuracy and performance cases, and the verdict on their targets."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from raybench.config.fields import LOAD, OF_THE_DECODER, TARGET, is_number

FIELDS = frozenset({"case_type", *LOAD, *TARGET})


class Judgement(NamedTuple):
    passed: bool
    reason: str


def is_performance(settings: Mapping[str, Any]) -> bool:
    if settings.get("case_type"):
        return bool(settings["case_type"] == "performance")
    return any(settings.get(name) is not None for name in LOAD)


def is_judged(settings: Mapping[str, Any]) -> bool:
    return settings.get("baseline") is not None or settings.get("case_type") is not None


def half_a_target(settings: Mapping[str, Any]) -> str | None:
    """The complaint, if there is a baseline without a threshold or the reverse."""
    if (settings.get("baseline") is None) == (settings.get("threshold") is None):
        return None
    given, missing = TARGET if settings.get("threshold") is None else reversed(TARGET)
    complaint = f"{given} needs a {missing}: half a target would pass anything. Add it, or remove the {given}."
    return f"{complaint} {OF_THE_DECODER}" if given == "threshold" else complaint


def unknown_scale(task: str, score: float) -> str:
    return (
        f"{task} scores {score:g}, on a scale that raybench cannot know, so it cannot count in points. "
        "Set eval.score_scale to the score of a perfect answer, such as 100."
    )


def measured(settings: Mapping[str, Any], row: Mapping[str, Any]) -> Decimal | None:
    """What a target is held against: output tokens per second, or the score in points."""
    if is_performance(settings):
        speed = row.get("output_tokens_per_s")
        return Decimal(str(speed)) if is_number(speed) else None
    if not is_number(row.get("score")) or row["score_scale"] is None:
        return None
    # A mean's last binary digits are noise, which would fail a score on the edge.
    return Decimal(f"{row['score']:.14g}") * 100 / Decimal(str(row["score_scale"]))


def judge(settings: Mapping[str, Any], row: Mapping[str, Any]) -> Judgement:
    """The verdict on a row of the cases table. Edges pass."""
    value = measured(settings, row)
    if failed := row.get("n_failed_requests"):
        return Judgement(False, f"{failed} of {row['n_requests']} requests failed")
    if row["status"] != "done":
        return Judgement(False, "the case failed" if row["status"] == "failed" else "not every document was scored")
    if value is None and not is_performance(settings) and is_number(row.get("score")):
        return Judgement(False, unknown_scale(row.get("task", "the task"), row["score"]))
    if value is None:
        return Judgement(False, f"no {'throughput' if is_performance(settings) else 'score'} was measured")
    if settings.get("baseline") is None:
        return Judgement(True, "measured, with no target")
    baseline, threshold = (Decimal(str(settings[name])) for name in TARGET)
    if is_performance(settings):
        passed = value >= threshold * baseline
        return Judgement(
            passed, f"{value:.2f} tokens/s is {'at least' if passed else 'below'} {threshold} x {baseline}"
        )
    passed = abs(value - baseline) <= threshold
    return Judgement(passed, f"{value:.2f} is {'' if passed else 'not '}within {threshold} points of {baseline}")
