"""What a search found and what it cost: the record that the store keeps, and the same in words."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raybench.analysis.advice import (
    MEASURED_LABEL,
    PASSED_LABEL,
    SAFE_LABEL,
    AnswerLine,
    settling_in_words,
    speedup_in_words,
)
from raybench.analysis.front import is_within
from raybench.analysis.labels import points_in_words
from raybench.analysis.outlook import Outlook, on_all, outlook
from raybench.analysis.stats import paired
from raybench.config.references import Model
from raybench.searcher.evidence import Answers
from raybench.searcher.live import SessionSource
from raybench.searcher.race import RACE_VERSION, Race
from raybench.searcher.settings import Search

Confirmed = dict[int, Answers | None]
Json = dict[str, Any]


class RowCounts(NamedTuple):
    """Token positions that went through the model for the search, and those that the whole grid would take."""

    run: int
    grid: int | None


def reason(race: Race, case: int) -> str | None:
    """Why a case was not run to the end. None for one that failed, whose row has the error."""
    evidence, standings = race.evidence, race.standings
    if case >= len(evidence) or not (evidence.usable[case] or evidence.failed[case]):
        return f"the budget of {race.ran_out} ran out before its first document"
    if evidence.failed[case] or standings is None:
        return None
    is_open = standings.racing[case] or case in race.finalists
    if is_open and race.ran_out is None and not race.held_out:
        return None
    why = f"the budget of {race.ran_out or 'the search'} ran out" if is_open else standings.why(case)
    return f"{why}, after {evidence.seen[case]:,} documents"


def record(
    search: Search,
    race: Race,
    live: SessionSource,
    name: Callable[[int], str],
    confirmed: Confirmed | None,
    rows: RowCounts,
) -> Json:
    """Without `confirmed`, the search has not ended."""
    evidence, standings, options = race.evidence, race.standings, search.options
    reference = standings.reference if standings else None
    found: Json = {
        "race": RACE_VERSION,
        "question": _question(search),
        "within": options.within,
        "safe": options.safe,
        "ended": confirmed is not None,
        "decided": confirmed is not None and race.is_decided,
        "ran_out": race.ran_out,
        "n_cases": len(live.points),
        "n_failed": int(evidence.failed.sum()),
        "n_racing": int((standings.racing.sum() if standings else 0) + (~evidence.usable & ~evidence.failed).sum()),
        "n_docs": live.documents,
        "n_held_out": len(race.held_out),
        **_cost(race, live, rows),
        "reference": None if reference is None else name(reference),
        "history": [
            {"samples": samples, "forwards": round(forwards), "racing": racing}
            | {"leader": name(leaders[0]) if leaders and not options.front else None}
            for samples, forwards, racing, leaders in race.history
        ],
        "answers": [],
    }
    if standings and confirmed is not None:
        for leader in standings.leaders:
            found["answers"].append({"name": name(leader), **_answer(search, race, live, confirmed, leader)})
    is_answered = found["decided"] and options.within is not None
    return found | {"summary": _summary(found, _two_lines(search, race, live, name) if is_answered else [])}


def _outlook(search: Search, race: Race, live: SessionSource, case: int) -> Outlook:
    standings, within = race.standings, search.options.within
    assert standings is not None and standings.reference is not None and within is not None
    parts = live.each_task.parts(standings.view.whole) if search.options.each_task else [standings.view.whole]
    beliefs = (
        part.belief(standings.reference, is_reference=bool(live.references), on_new_documents=True) for part in parts
    )
    found = [outlook(belief.of([case]), within) for belief in beliefs]
    return found[0] if len(found) == 1 else on_all(dict(zip(live.tasks, found, strict=False)))


def _two_lines(search: Search, race: Race, live: SessionSource, name: Callable[[int], str]) -> list[str]:
    """The answer of `within`, and a faster case that only passed on the documents that it saw."""
    standings, options = race.standings, search.options
    assert standings is not None and standings.reference is not None and options.within is not None
    view, reference, (leader,) = standings.view, standings.reference, standings.leaders

    def line(label: str, case: int) -> str:
        if case == reference:
            return str(AnswerLine(label, name(case), "the reference itself"))
        speedup = speedup_in_words(math.exp(view.speed[case] - view.speed[reference]), "tpf")
        return str(AnswerLine(label, name(case), f"{speedup}; {_outlook(search, race, live, case).in_words()}"))

    if not options.safe:
        return [line(MEASURED_LABEL, leader)]
    passed = view.complete & (view.speed > view.speed[leader]) & (view.score >= view.score[reference] - options.within)
    if not passed.any():
        return [line(SAFE_LABEL, leader)]
    faster = view.top(passed, view.speed, view.score)
    expected = _outlook(search, race, live, faster)
    settling = settling_in_words(expected.documents_beyond(view.whole.documents), expected.task)
    return [line(SAFE_LABEL, leader), line(PASSED_LABEL, faster), settling]


def _cost(race: Race, live: SessionSource, rows: RowCounts) -> Json:
    evidence = race.evidence
    is_measured = evidence.usable.any() and not np.isnan(evidence.forwards).any()
    per_document = (evidence.forwards / np.maximum(evidence.seen, 1))[evidence.usable]
    return {
        "samples": race.samples + live.samples_unused,
        "forwards": round(race.forwards) if is_measured else None,
        # Estimated, from what each case's documents have cost so far.
        "grid_forwards": round(per_document.mean() * len(live.points) * live.documents) if is_measured else None,
        "shared": live.is_shared,
        "rows_run": rows.run,
        "grid_rows": rows.grid,
    }


def _answer(search: Search, race: Race, live: SessionSource, confirmed: Confirmed, leader: int) -> Json:
    """What the search and the confirmation measured of a leader, against the reference if that is another case."""
    assert race.standings is not None
    options, reference = search.options, race.standings.reference
    against = None if reference == leader else reference
    ours = {"search": race.evidence.answers(leader), "confirm": confirmed.get(leader)}
    theirs = {} if against is None else {"search": race.evidence.answers(against), "confirm": confirmed.get(against)}
    columns = {
        f"{stage}_{key}": value
        for stage, answers in ours.items()
        for key, value in _measured(answers, theirs.get(stage), live).items()
    }
    case_ids = [case.case_id for case in live.points[leader]]
    answer = {"case_ids": case_ids, "is_reference": leader == reference, "columns": columns}
    if against is None:
        return answer
    if len(live.tasks) > 1:
        for stage, start in (("search", 0), ("confirm", race.held_out.start)):
            columns |= _worst_task(stage, ours[stage], theirs[stage], start, live)
    # A race that was cut short may have seen nothing of some task.
    if options.within is not None and (race.is_decided or not options.each_task):
        columns |= _outlook(search, race, live, leader).as_columns()
    model, other_model = (Model.of(live.points[case][0].settings) for case in (leader, against))
    return answer | {"other_model": None if model == other_model else str(other_model)}


def _worst_task(
    stage: str, answers: Answers | None, reference: Answers | None, start: int, live: SessionSource
) -> Json:
    gaps = live.each_task.differences(answers, reference, start) if answers and reference else []
    means = [(float(gap.mean()), task) for gap, task in zip(gaps, live.tasks, strict=False) if len(gap)]
    points, task = min(means) if means else (None, None)
    return {f"{stage}_worst_task": task, f"{stage}_worst_task_points": points}


def _question(search: Search) -> str:
    options = search.options
    if options.within is not None:
        on_each = " on each task" if options.each_task else ""
        return f"Fastest {'safely ' if options.safe else ''}within {points_in_words(options.within)}{on_each}"
    if options.front:
        return f"Front of {options.metric} against TPF"
    return f"Best {options.metric}"


def _measured(answers: Answers | None, reference: Answers | None, live: SessionSource) -> Json:
    """Plain means over the documents at hand. A difference is in points, and positive where the case is better."""
    columns: Json = dict.fromkeys(("n_docs", "score", "tpf", "difference_points", "difference_low", "difference_high"))
    if answers is None or np.isnan(answers.score).all():
        return columns
    good = ~np.isnan(answers.score)
    forwards = answers.nfe[good].sum()
    columns["n_docs"], columns["score"] = int(good.sum()), live.as_score(float(answers.score[good].mean()))
    columns["tpf"] = float(answers.tokens[good].sum() / forwards) if forwards > 0 else None
    if reference is not None:
        length = min(len(answers.score), len(reference.score))
        pairs = np.array([reference.score[:length], answers.score[:length]])
        pairs = pairs[:, ~np.isnan(pairs).any(axis=0)]
        if pairs.size:
            test = paired(pairs[0], pairs[1], scale=100)
            columns |= {"difference_points": test.difference, "difference_low": test.low, "difference_high": test.high}
    return columns


def _summary(found: Json, two_lines: list[str]) -> list[str]:
    lines = []
    if not found["ended"]:
        lines.append("The search has not ended. The same command resumes it.")
    elif found["ran_out"] and not found["decided"]:
        lines.append(
            f"The budget of {found['ran_out']} is too small to decide: {found['n_racing']:,} of {found['n_cases']:,} "
            "cases are still in the race. Raise it, and the search goes on from the stored samples."
        )
    elif not found["answers"]:
        what = "every case" if found["n_failed"] == found["n_cases"] else "the reference"
        lines.append(f"There is no answer, because {what} failed.")
    heading = found["question"] + ("" if found["decided"] else " so far")
    if len(found["answers"]) > 1:
        lines.append(f"{heading}: {len(found['answers'])} cases.")
    elif found["answers"]:
        lines += _answer_in_words(found, found["answers"][0], heading, two_lines)
    if found["n_failed"] and found["answers"]:
        lines.append(f"Left out because they failed: {found['n_failed']:,} of {found['n_cases']:,} cases.")
    return [*lines, _cost_in_words(found)]


def _answer_in_words(found: Json, answer: Json, heading: str, two_lines: list[str]) -> list[str]:
    lines = [f"{heading}: {answer['name']}."]
    if two_lines:
        lines = [f"{heading} of the reference:", *two_lines]
    if model := answer.get("other_model"):
        lines.append(f"This is a comparison across models: the reference is of {model}. Search each model alone.")
    lines.append(f"In the search: {_figures(answer['columns'], 'search')}.")
    return lines + _confirmation(found, answer["columns"])


def _cost_in_words(found: Json) -> str:
    cost = f"It took {found['samples']:,} of the {found['n_cases'] * found['n_docs']:,} samples of these cases"
    # Where cases share blocks, the forwards that they ask for say little of the cost.
    if found["shared"] and found["rows_run"]:
        cost += f", and ran {found['rows_run']:,} rows"
        if found["grid_rows"]:
            cost += f", about {found['rows_run'] / found['grid_rows']:.0%} of what a run of the whole grid would"
    elif found["grid_forwards"] and not found["shared"]:
        cost += f", and about {found['forwards'] / found['grid_forwards']:.1%} of their forwards"
    return f"{cost}."


def _figures(columns: Json, stage: str) -> str:
    score, tpf, docs, points = (columns[f"{stage}_{key}"] for key in ("score", "tpf", "n_docs", "difference_points"))
    text = f"score {score:.4g}{'' if tpf is None else f' at TPF {tpf:.2f}'} on {docs:,} documents"
    if points is None:
        return text
    low, high = columns[f"{stage}_difference_low"], columns[f"{stage}_difference_high"]
    text += f", {points:+.2f} points against the reference (95% paired interval {low:+.2f} to {high:+.2f})"
    if task := columns.get(f"{stage}_worst_task"):
        text += f", and {columns[f'{stage}_worst_task_points']:+.2f} on its worst task, {task}"
    return text


def _confirmation(found: Json, columns: Json) -> list[str]:
    if columns["confirm_score"] is None:
        why = "no documents were held out" if not found["n_held_out"] else "the held-out documents could not be run"
        return [f"Not confirmed, since {why}. Its score in the search is partly luck."]
    lines = [f"On documents that the search never saw: {_figures(columns, 'confirm')}."]
    if columns["confirm_difference_points"] is not None:
        allowance = points_in_words(found["within"])
        if is_within(columns["confirm_difference_low"], 0, found["within"]):
            what = " for the mean over the tasks" if "confirm_worst_task" in columns else ""
            lines.append(f"That confirms it{what}: the whole interval is within {allowance}.")
        elif is_within(columns["confirm_difference_high"], 0, found["within"]):
            lines.append(f"These documents are too few to settle whether it is within {allowance}.")
        else:
            lines.append(f"That contradicts the search: the whole interval is more than {allowance} behind.")
    return lines
