"""What a store remembers so that its samples stay valid when more comes to enter a generation key."""

from dataclasses import dataclass, field
from typing import Self

from raybench.keys import joined_key

_PREFIXES = {"former": "first key of ", "first_files": "first files of ", "last_files": "last files of "}
"""Format 1 writes the notes among the salts, with these before their keys."""


@dataclass
class KeyNotes:
    """Each mapping is by the generation key as it is made today."""

    former: dict[str, str] = field(default_factory=dict)
    """The key under which an earlier release stored the same work."""
    first_files: dict[str, str] = field(default_factory=dict)
    """The fingerprint of a server's files when the store first saw them."""
    last_files: dict[str, str] = field(default_factory=dict)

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

        A server's files enter it only once they differ from those that the store first saw. So samples from a
        release that did not look at them stay valid. Where they cannot be seen, those last seen are assumed.
        """
        key = self.former.get(key, key)
        files = files_key or self.last_files.get(key)
        if files is None:
            return key
        self.last_files[key] = files
        return key if self.first_files.setdefault(key, files) == files else joined_key(key, files)

    def renaming(self, other: "KeyNotes") -> dict[str, str]:
        """For the keys of another store that mean something else under these notes, the key that means the same."""
        renamed = dict(self.former)
        for key, ours in self.first_files.items():
            if (theirs := other.first_files.get(key, ours)) != ours:
                renamed |= {key: joined_key(key, theirs), joined_key(key, ours): key}
        return renamed
