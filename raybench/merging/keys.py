"""The generation keys of the merged store.

Each store salts its keys when `--fresh` sets samples aside, so one key can hold the samples that count in one store
and those that were set aside in another. The first store that has a run's samples decides which of the two they are.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raybench.merging.source import SourceStore
from raybench.store.key_notes import KeyNotes
from raybench.store.marker import with_salt


class _Pile(NamedTuple):
    """What one source has under one key."""

    base: str
    """The unsalted key, as the merged store has it."""
    salt: str | None
    counting_salt: str | None
    is_undone: bool
    runs: Counter[str]
    """How many of its samples each run made."""

    @property
    def counts(self) -> bool:
        return self.salt == self.counting_salt


class Keys:
    """`notes`, `salts` and `undone` are for the marker of the merged store."""

    def __init__(self, sources: Sequence[SourceStore]) -> None:
        written = {name: value for source in reversed(sources) for name, value in source.marker.notes.written().items()}
        self.notes, _ = KeyNotes.split(written)
        self.undone: dict[str, list[str]] = {}
        self._piles = dict(self._read(sources))
        self._counting: dict[str, str | None] = {}
        self._deciding: dict[tuple[str, str], tuple[SourceStore, str]] = {}
        """For an unsalted key and a run: the first source that has those samples, and its key for them."""
        for place, pile in self._piles.items():
            self._counting.setdefault(pile.base, pile.counting_salt)
            for run_id in pile.runs:
                self._deciding.setdefault((pile.base, run_id), place)
        self.salts = {base: salt for base, salt in self._counting.items() if salt}
        self._targets = {}
        for (source, key), pile in self._piles.items():
            salt, counting = self._salt_for(pile), self._counting[pile.base]
            self._targets[source, key] = with_salt(pile.base, salt)
            if salt and salt != counting and (counting is None or pile.is_undone):
                self.undone.setdefault(pile.base, []).append(salt)

    def _read(self, sources: Sequence[SourceStore]) -> Iterator[tuple[tuple[SourceStore, str], _Pile]]:
        """In the order of the sources. In each, the samples that count come first."""
        keys_of = {source: source.keys() for source in sources}
        # A source whose marker was lost finds its salts by trying keys, and the others' keys help with that.
        every_key = set().union(*keys_of.values())
        for source, keys in keys_of.items():
            made_of, renamed = source.marker.unsalted(every_key), self.notes.renaming(source.marker.notes)
            piles = {}
            for key in sorted(keys):
                base, salt = made_of[key]
                run_ids = source.holdings.table["run_id"].take(source.holdings.rows_of(key)).to_pylist()
                counting, is_undone = source.marker.salts.get(base), salt in source.marker.undone.get(base, ())
                piles[source, key] = _Pile(renamed.get(base, base), salt, counting, is_undone, Counter(run_ids))
            yield from sorted(piles.items(), key=lambda item: not item[1].counts)

    def _salt_for(self, pile: _Pile) -> str | None:
        """That of the merged store, for samples that their source counts and for those that an earlier one does."""
        counting = self._counting[pile.base]
        if pile.counts or (pile.runs and all(self._counts(pile.base, run_id) for run_id in pile.runs)):
            return counting
        if pile.salt is None and counting is None:
            # The unsalted key is taken by the samples that count. The id of a run that made these is free.
            return min(pile.runs, default=None)
        return pile.salt

    def _counts(self, base: str, run_id: str) -> bool:
        return self._piles[self._deciding[base, run_id]].counts

    def base(self, source: SourceStore, key: str) -> str:
        return self._piles[source, key].base

    def of_row(self, source: SourceStore, key: str) -> str:
        return self._targets[source, key]

    def of_sample(self, source: SourceStore, key: str, run_id: str) -> str:
        """A sample that an earlier source set aside is set aside, too."""
        pile = self._piles[source, key]
        is_overruled = pile.counts and not self._counts(pile.base, run_id)
        return self._targets[self._deciding[pile.base, run_id] if is_overruled else (source, key)]

    def overruled(self) -> int:
        """How many samples count in their source, and are set aside because an earlier one did that."""
        counting = (pile for pile in self._piles.values() if pile.counts)
        return sum(n for pile in counting for run_id, n in pile.runs.items() if not self._counts(pile.base, run_id))
