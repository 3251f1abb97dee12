"""Choosing rows and columns: what `--where`, `--sort` and `--columns` mean."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raybench.analysis.query import Names
from raybench.analysis.rows import CaseRow
from raybench.config import fields
from raybench.config.order import natural
from raybench.config.table_file import plain_name
from raybench.errors import ConfigError, suggest

_CONDITION = re.compile(r"\s*([^<>=!~]+?)\s*(<=|>=|!=|==|=|<|>|~)\s*(.*?)\s*", re.DOTALL)
_ORDERINGS = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}


def find_column(name: str, known: Sequence[str], place: str) -> str:
    found = [name] if name in known else [other for other in known if plain_name(other) == plain_name(name)]
    if not found:
        raise ConfigError(f"{place} has no column {name.strip()!r}. {suggest(name, known)}")
    return found[0]


def find_columns(names: Names, known: Sequence[str], place: str) -> list[str]:
    """The columns of a list such as `a,b`. A metric's own comma, as in `exact_match,strict`, does not split it."""
    text = names if isinstance(names, str) else ",".join(names or ())
    parts = [part.strip() for part in text.split(",") if part.strip()]
    found = []
    while parts:
        count = 2 if ",".join(parts[:2]) in known else 1
        found.append(find_column(",".join(parts[:count]), known, place))
        del parts[:count]
    return list(dict.fromkeys(found))


def find_case(prefix: str, case_ids: Iterable[str], place: str) -> str:
    found = [case_id for case_id in case_ids if case_id.startswith(prefix.lower())]
    if not found:
        raise ConfigError(f"{place} has no case {prefix!r}. `raybench show` lists the ids.")
    if len(found) > 1:
        raise ConfigError(f"{place}: {len(found):,} cases begin with {prefix!r}. Give more of the id.")
    return found[0]


class Condition:
    """`COLUMN OP VALUE`, where OP compares, or is `~` for "contains"."""

    def __init__(self, text: str, known: Sequence[str], place: str) -> None:
        match = _CONDITION.fullmatch(text)
        if not match:
            raise ConfigError(f"--where {text!r} is not a condition. Write one like 'score>=0.7' or status=failed.")
        self.column = find_column(match[1], known, place)
        self._text, self._operator, self.value = text, match[2], match[3]

    def __str__(self) -> str:
        return f"--where {self._text!r}"

    def apply(self, table: pa.Table) -> pa.Table:
        return table.filter(self._mask(table[self.column]))

    def choose(self, rows: Sequence[CaseRow]) -> list[CaseRow]:
        values = pa.array([row[self.column] for row in rows])
        mask = self._mask(values.cast(pa.string()) if values.type == pa.null() else values)
        return list(itertools.compress(rows, mask.to_pylist()))

    def _mask(self, values: Any) -> Any:
        try:
            return self._holds(values)
        except pa.ArrowException:
            raise ConfigError(
                f"{self}: {self.column} holds {values.type}, which cannot be compared "
                f"with {self.value!r} by {self._operator}. Change the value or the operator."
            ) from None

    def _holds(self, values: Any) -> Any:
        if self._operator == "~":
            return pc.match_substring(values.cast(pa.string()), self.value, ignore_case=True)
        if self.value == "null" and self._operator not in _ORDERINGS:
            equal = pc.is_null(values)
        elif self.column == "case_id" and self._operator not in _ORDERINGS:
            equal = pc.starts_with(values, self.value.lower())
        elif self.column in (*fields.WEIGHTS, "accept_rule") and self._operator not in _ORDERINGS:
            # The store has whole paths, and people know them by their ends.
            end = re.escape(self.value.removeprefix("./").rstrip("/"))
            equal = pc.match_substring_regex(values, f"(^|[/:]){end}$").fill_null(False)
        else:
            is_fraction = pa.types.is_integer(values.type) and not self.value.isdigit()
            wanted = pa.scalar(self.value).cast(pa.float64() if is_fraction else values.type)
            if self._operator in _ORDERINGS:
                return _ORDERINGS[self._operator](values, wanted)
            equal = pc.equal(values, wanted).fill_null(False)
        return pc.invert(equal) if self._operator == "!=" else equal


def read_conditions(where: Names, known: Sequence[str], place: str) -> list[Condition]:
    texts = [where] if isinstance(where, str) else where or ()
    return [Condition(text, known, place) for text in texts]


def meeting(conditions: Iterable[Condition], table: pa.Table) -> pa.Table:
    for condition in conditions:
        table = condition.apply(table)
    return table


def sort_keys(names: str | None, known: Sequence[str], place: str) -> list[tuple[str, str]]:
    """From a list such as `-score,tpf`, where a minus puts the largest first."""
    parts = [part.strip() for part in (names or "").split(",")]
    keys = []
    for name in find_columns(",".join(part.removeprefix("-") for part in parts), known, place):
        is_falling = f"-{plain_name(name.partition(',')[0])}" in map(plain_name, parts)
        keys.append((name, "descending" if is_falling else "ascending"))
    return keys


def sort(table: pa.Table, keys: Sequence[tuple[str, str]]) -> pa.Table:
    for name, _ in keys:
        if pa.types.is_list(table[name].type):
            raise ConfigError(f"--sort: {name} holds lists, which have no order. Sort by another column.")
    if not keys:
        return table
    return table.take(pc.sort_indices(pa.table({name: _ranks(table[name]) for name, _ in keys}), list(keys)))


def _ranks(values: Any) -> Any:
    """Text as its place in the natural order."""
    if not pa.types.is_string(values.type):
        return values
    return pc.index_in(values, pa.array(sorted(values.drop_null().unique().to_pylist(), key=natural), values.type))
