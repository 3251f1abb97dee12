"""Telling the user of failures as they happen, without flooding the terminal."""

import logging
from collections import Counter
from collections.abc import Hashable

from raybench.errors import headline
from raybench.planner.case import Case

log = logging.getLogger(__name__)


class Messages:
    def __init__(self, swept: tuple[str, ...]) -> None:
        self.swept = swept
        self._shown: Counter[tuple[int, str]] = Counter()
        self._said: set[Hashable] = set()

    def describe(self, case: Case) -> str:
        params = ", ".join(f"{name}={value}" for name, value in case.params(self.swept).items())
        return f"case {case.case_id} ({params or case.task})"

    def once(self, topic: Hashable, message: str, level: int = logging.WARNING) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.log(level, message)

    def case_failed(self, case: Case, error: str) -> None:
        self._say(logging.ERROR, f"{self.describe(case)} failed", error, most=30)

    def document_failed(self, case: Case, doc_id: int, error: str) -> None:
        self._say(logging.WARNING, f"{self.describe(case)}, {case.task} document {doc_id}", error, most=3)

    def _say(self, level: int, subject: str, error: str, *, most: int) -> None:
        """Errors that differ only in their numbers are of one kind, of which the first `most` are printed."""
        line = headline(error)
        kind = level, "".join(letter for letter in line if not letter.isdigit())
        self._shown[kind] += 1
        if self._shown[kind] <= most:
            rest = " (More of these are only stored.)" if self._shown[kind] == most else ""
            log.log(level, f"{subject}: {line}{rest}")
