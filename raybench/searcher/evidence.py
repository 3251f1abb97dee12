"""What a race has seen. Every case has seen a prefix of one order of the documents, which ends at a rung."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

FIRST_RUNG = 4
_BORROWED_DOCS = 24
"""The weight, in documents, of the other cases' noise in the estimate of one case's."""
_SPEED_SPAN = 0.5
"""A change in speed that any document may bring, however alike the cases have been so far."""
_ERRORS_BORNE = 2
_ERROR_SHARE_BORNE = 0.02


class Answers(NamedTuple):
    """One case on some documents. A score is in points, and higher is better. What is unknown is NaN."""

    score: Floats
    tokens: Floats
    nfe: Floats


def rungs(documents: int, growth: float) -> Ints:
    """The prefix lengths. They double while a step is cheap, and the last steps are even ones."""
    found = [min(FIRST_RUNG, documents)]
    while found[-1] < documents:
        last = found[-1]
        step = max(min(last, 16), min(round(last * (growth - 1)), math.ceil(documents * (growth - 1) / 3)))
        found.append(documents if last + 1.5 * step > documents else last + step)
    return np.array(found)


class _Speeds:
    """The logarithm of every case's TPF: its value on each prefix, and how much a document moves it."""

    def __init__(self, lengths: Ints) -> None:
        self.at_rung = np.empty((0, len(lengths)))
        self.by_document = np.empty((0, lengths[-1]), np.float32)
        self._noise = np.empty(0)
        self._weighed_on = np.empty(0, np.int64)

    def grow(self, cases: int) -> None:
        self.at_rung = _extended(self.at_rung, cases, np.nan)
        self.by_document = _extended(self.by_document, cases, 0)
        self._noise = _extended(self._noise, cases, 0)
        self._weighed_on = _extended(self._weighed_on, cases, 0)

    def weigh(self, cases: Ints, peers: Ints, length: int) -> None:
        """Measure the noise of `cases` around the mean of the other `peers`, which include them."""
        others = len(peers) - 1
        if others and length > 1:
            speeds = self.by_document[cases, :length]
            rest = (self.by_document[peers, :length].sum(axis=0) - speeds) / others
            self._noise[cases] = (speeds - rest).var(axis=1, ddof=1) * others / (others + 1)
            self._weighed_on[cases] = length

    def noises(self, usable: Flags) -> Floats:
        """Each case's variance on one document. A few documents say little, so the other cases' counts too."""
        seen = self._weighed_on * usable
        noise = np.where(usable, self._noise, 0)
        pooled = np.average(noise, weights=np.minimum(seen, 64)) if seen.any() else _SPEED_SPAN**2 / 4
        return (noise * seen + pooled * _BORROWED_DOCS + _SPEED_SPAN**2 / 2) / (seen + _BORROWED_DOCS)


class Evidence:
    def __init__(self, documents: int, growth: float, *, is_shared: bool) -> None:
        self.lengths = rungs(documents, growth)
        self.is_shared = is_shared
        self.rung: Ints = np.empty(0, np.int64)
        """The last one that each case has finished, or -1."""
        self.failed: Flags = np.empty(0, np.bool_)
        self.forwards: Floats = np.empty(0)
        self._answers: list[Answers] = []
        self._errors: dict[int, Ints] = {}
        self._answered = np.zeros(documents, np.bool_)
        self._speeds = _Speeds(self.lengths)

    def __len__(self) -> int:
        return len(self.rung)

    def grow(self, cases: int) -> None:
        self._answers += [Answers(*np.empty((3, 0)))] * (cases - len(self))
        self.rung = _extended(self.rung, cases, -1)
        self.failed = _extended(self.failed, cases, False)
        self.forwards = _extended(self.forwards, cases, 0)
        self._speeds.grow(cases)

    @property
    def seen(self) -> Ints:
        return np.where(self.rung < 0, 0, self.lengths[self.rung])

    @property
    def usable(self) -> Flags:
        return (self.rung >= 0) & ~self.failed

    @property
    def complete(self) -> Flags:
        return (self.rung == len(self.lengths) - 1) & ~self.failed

    def answers(self, case: int) -> Answers:
        return self._answers[case]

    def scores(self, case: int) -> Floats:
        """The case's mean stands in for an error."""
        score = self._answers[case].score
        return np.where(np.isnan(score), np.nanmean(score), score) if case in self._errors else score

    def add(self, found: dict[int, Answers | None]) -> None:
        """Take in one round: the next documents of some cases, or None where a case failed."""
        for case, answers in found.items():
            if answers is None:
                self.failed[case] = True
            else:
                self._extend(case, answers)
        for case, errors in self._errors.items():
            # A case must not win by failing on the hard documents. Those that no case answers are left out for all.
            borne = max(_ERRORS_BORNE, _ERROR_SHARE_BORNE * self.lengths[self.rung[case]])
            self.failed[case] |= self._answered[errors].sum() > borne
        usable = self.usable
        if usable.sum() < 2:
            return
        # The case that went furthest can be compared only as far as the next one went.
        reach = np.where(usable, self.rung, -1)
        moved = np.unique([reach.argmax(), *(case for case in found if usable[case])])
        reach = np.minimum(reach, np.sort(reach)[-2])
        for rung in set(reach[moved].tolist()):
            self._speeds.weigh(moved[reach[moved] == rung], np.flatnonzero(reach >= rung), int(self.lengths[rung]))

    def _extend(self, case: int, new: Answers) -> None:
        self._answers[case] = whole = Answers(*map(np.concatenate, zip(self._answers[case], new, strict=True)))
        length = len(whole.score)
        self.rung[case] = rung = self.lengths.searchsorted(length)
        good = ~np.isnan(whole.score)
        self._answered[:length] |= good
        table = np.array(whole)
        if not good.all():
            self._errors[case] = np.flatnonzero(~good)
            table[:, ~good] = 0
        ends = self.lengths[: rung + 1] - 1
        counts = good.cumsum()[ends]
        tokens, forwards = table[1:].cumsum(axis=1)[:, ends]
        self.forwards[case] = forwards[-1]
        if not counts[-1]:
            self.failed[case] = True
            return
        tokens, forwards = np.maximum(tokens, 0.5), np.maximum(forwards, 0.5)  # an empty answer is slow, not unknown
        self._speeds.at_rung[case, : rung + 1] = np.where(counts, np.log(tokens / forwards), np.nan)
        self._speeds.by_document[case, :length] = (table[1] / tokens[-1] - table[2] / forwards[-1]) * counts[-1]

    def speed(self) -> tuple[Floats, Floats]:
        """The logarithm of each case's TPF on all the documents, and its variance.

        The cases that went further show how much faster or slower the later documents are for everyone.
        """
        usable, rung, lengths = self.usable, self.rung, self.lengths
        at_rung, noise = self._speeds.at_rung, self._speeds.noises(usable)
        steps = np.diff(at_rung[usable], axis=1)
        took = ~np.isnan(steps)
        takers = np.maximum(took.sum(axis=0), 1)
        step = np.where(took, steps, 0).sum(axis=0) / takers
        doubt = noise[usable] @ took / takers**2 * -np.diff(1 / lengths)
        ahead, shared = (np.append(np.cumsum(each[::-1])[::-1], 0)[rung] for each in (step, doubt))
        mean = np.where(usable, at_rung[np.arange(len(rung)), rung] + ahead, np.nan)
        return mean, noise * (1 / lengths[rung] - 1 / lengths[-1]) + shared


def _extended(array: NDArray[Any], rows: int, fill: float) -> NDArray[Any]:
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), fill, array.dtype)])
