"""The key under which a case's samples are stored."""

from raybench.engines.protocol import Identity
from raybench.keys import joined_key, text_key
from raybench.planner.case import Case
from raybench.tasks.protocol import Loaded


def key_of(case: Case, identity: Identity, loaded: Loaded | None, remembered: dict[str, str]) -> str:
    """The key before any salt. `remembered` is the store's mapping of salts, to which this may add.

    A server's files enter the key only once they differ from those that the store first saw. So samples from a
    release that did not look at them stay valid. Where they cannot be seen, those last seen are assumed.
    """
    key = base_key(case, identity, loaded)
    files = case.server_files or remembered.get(f"last files of {key}")
    if files is None:
        return key
    remembered[f"last files of {key}"] = files
    return key if remembered.setdefault(f"first files of {key}", files) == files else joined_key(key, files)


def base_key(case: Case, identity: Identity, loaded: Loaded | None) -> str:
    documents = loaded.documents if loaded else []
    parts = [case.behaviour, identity.version, identity.weights]
    if case.settings["timing"]:
        # A timing is of the whole set of prompts, so it cannot be extended.
        parts.append(text_key([document.key for document in documents]))
    elif case.backend.stops_at_until and documents:
        parts.append(text_key(documents[0].prompts[0].stops))
    if loaded and loaded.encoding:
        parts.append(loaded.encoding)
    return joined_key(*parts)


def salted(key: str, salts: dict[str, str]) -> str:
    """Discarding samples gives their key a salt. The old ones stay for the earlier sweeps that show them."""
    return joined_key(key, salts[key]) if key in salts else key
