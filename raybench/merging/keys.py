"""The generation keys of the merged store.

Each store salts its keys when `--fresh` sets samples aside, so one key can hold the samples that count in one store
and those that were set aside in another. In the merged store, all that count get the latest salt of any source.
"""

from collections import defaultdict
from collections.abc import Sequence

from raybench.keys import joined_key
from raybench.merging.source import Source

# Beside its salts, a marker has notes with these beginnings. `planner/generations.py` writes them.
_FIRST_KEY, _FIRST_FILES, _LAST_FILES = _NOTES = ("first key of ", "first files of ", "last files of ")


class Keys:
    def __init__(self, sources: Sequence[Source]) -> None:
        own_keys = {source: source.keys() for source in sources}
        # A source whose marker was lost finds its salts by trying keys, and the others' keys help with that.
        every_key = set().union(*own_keys.values())
        made_of = {source: source.marker.unsalted(every_key) for source in sources}
        self.salts: dict[str, str] = {}
        """For the marker of the merged store."""
        for source in reversed(sources):
            self.salts |= {name: value for name, value in source.marker.salts.items() if name.startswith(_NOTES)}
        renamed = {source: self._renamed(source) for source in sources}
        self._choose_salts(renamed)
        self._bases: dict[tuple[Source, str], str] = {}
        self._targets: dict[tuple[Source, str], str] = {}
        self._set_aside: dict[tuple[str, str], dict[Source, str]] = defaultdict(dict)
        """For an unsalted key and a run: the sources that set those samples aside, each with their key here."""
        for source in sources:
            for key in own_keys[source]:
                base, salt = made_of[source][key]
                counts = salt == source.marker.salts.get(base)
                self._bases[source, key] = base = renamed[source].get(base, base)
                self._targets[source, key] = target = _salted(base, self.salts.get(base) if counts else salt)
                if not counts:
                    samples = source.holdings.samples
                    for run_id in samples.table["run_id"].take(samples.rows_of(key)).unique().to_pylist():
                        self._set_aside[base, run_id][source] = target

    def _renamed(self, source: Source) -> dict[str, str]:
        """The unsalted keys that mean something else under the merged notes than under the source's own."""
        renamed = {}
        for name, value in self.salts.items():
            if name.startswith(_FIRST_KEY):
                renamed[name.removeprefix(_FIRST_KEY)] = value
            elif name.startswith(_FIRST_FILES) and (own := source.marker.salts.get(name, value)) != value:
                key = name.removeprefix(_FIRST_FILES)
                renamed |= {key: joined_key(key, own), joined_key(key, value): key}
        return renamed

    def _choose_salts(self, renamed: dict[Source, dict[str, str]]) -> None:
        offered: dict[str, dict[Source, str]] = defaultdict(dict)
        for source, names in renamed.items():
            for base, salt in source.marker.salts.items():
                if not base.startswith(_NOTES):
                    offered[names.get(base, base)][source] = salt
        known = {source: {*source.marker.runs, *(run["run_id"] for run in source.runs)} for source in renamed}
        for base, salts in offered.items():
            # A salt is a run's id, and begins with its time. Clocks differ, so one that a source has replaced is last.
            replaced = {
                salt
                for salt in salts.values()
                for source, own in salts.items()
                if own != salt and salt in known[source]
            }
            self.salts[base] = max(set(salts.values()) - replaced or salts.values())

    def base(self, source: Source, key: str) -> str:
        return self._bases[source, key]

    def of_row(self, source: Source, key: str) -> str:
        return self._targets[source, key]

    def counts(self, source: Source, key: str) -> bool:
        """Whether a run on the merged store would use the samples of a row with this key."""
        base = self.base(source, key)
        return self.of_row(source, key) == _salted(base, self.salts.get(base))

    def of_sample(self, source: Source, key: str, run_id: str) -> str:
        """A sample that a copy of its store set aside is set aside, too."""
        elsewhere = self._set_aside.get((self.base(source, key), run_id), {})
        if elsewhere and source not in elsewhere:
            return next(iter(elsewhere.values()))
        return self.of_row(source, key)


def _salted(base: str, salt: str | None) -> str:
    return joined_key(base, salt) if salt else base
