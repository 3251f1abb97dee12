"""What a store remembers so that its samples stay valid when more comes to enter a generation key."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Self

from raybench.keys import joined_key

_PREFIXES = {
    "former": "first key of ",
    "first_files": "first files of ",
    "last_files": "last files of ",
    "corrected": "corrected key of ",
}
"""Format 1 writes the notes among the salts, with these before their keys."""


@dataclass
class KeyNotes:
    """Each mapping is by the generation key as it is made today."""

    former: dict[str, str] = field(default_factory=dict)
    """The key under which an earlier release stored the same work."""
    first_files: dict[str, str] = field(default_factory=dict)
    """The fingerprints of a server's files and of its program, with a space between, as first seen."""
    last_files: dict[str, str] = field(default_factory=dict)
    corrected: dict[str, str] = field(default_factory=dict)
    """The key of the samples that replace those which were made wrongly."""

    @classmethod
    def split(cls, written: dict[str, str]) -> tuple[Self, dict[str, str]]:
        """The notes in a marker's `salts`, and the true salts."""
        notes = {
            name: {key.removeprefix(prefix): value for key, value in written.items() if key.startswith(prefix)}
            for name, prefix in _PREFIXES.items()
        }
        prefixes = tuple(_PREFIXES.values())
        return cls(**notes), {key: value for key, value in written.items() if not key.startswith(prefixes)}

    def written(self) -> dict[str, str]:
        return {prefix + key: value for name, prefix in _PREFIXES.items() for key, value in getattr(self, name).items()}

    def stored_key(self, key: str, files_key: str | None) -> str:
        """The key that this store uses for the work, before any salt.

        A server's files and program enter it only once they differ from those that the store first saw. So samples
        from a release that did not look at them stay valid. What cannot be seen is assumed to be as last seen.
        """
        key = self.former.get(key, key)
        files = _completed(files_key or "", self.last_files.get(key, ""))
        if not files:
            return key
        self.last_files[key] = files
        self.first_files[key] = _completed(self.first_files.get(key, ""), files)
        changed = joined_key(key, files)
        return key if self.first_files[key] == files else self.former.get(changed, changed)

    def renaming(self, other: "KeyNotes") -> dict[str, str]:
        """For the keys of another store that mean something else under these notes, the key that means the same."""
        renamed = dict(self.former)
        for key, ours in self.first_files.items():
            theirs = _completed(other.first_files.get(key, ""), ours)
            if theirs != _completed(ours, theirs):
                renamed |= {key: joined_key(key, theirs), joined_key(key, ours): key}
        return renamed


def _completed(seen: str, other: str) -> str:
    """With the other's fingerprint in place of each that is missing."""
    pairs = zip_longest(seen.split(" "), other.split(" "), fillvalue="")
    return " ".join(ours or theirs for ours, theirs in pairs).rstrip()
