"""The key under which a case's samples are stored."""

from collections.abc import Callable

from raybench.engines.protocol import Identity
from raybench.keys import joined_key, text_key
from raybench.planner.case import Case
from raybench.tasks.protocol import Loaded


def key_of(
    case: Case,
    identity: Identity,
    loaded: Loaded | None,
    remembered: dict[str, str],
    is_stored: Callable[[str], bool] = lambda _: False,
) -> str:
    """The key before any salt. `remembered` is the store's mapping of salts, to which this may add.

    A server's files enter the key only once they differ from those that the store first saw. So samples from a
    release that did not look at them stay valid. Where they cannot be seen, those last seen are assumed.
    """
    key = _key(case, case.behaviour, case.backend.version_for(case.settings, identity.version), identity, loaded)
    if case.first_release:
        # The first release told versions of Diffulex apart by every byte of their files. Its samples stay in use.
        older = _key(case, *case.first_release, identity, loaded)
        if is_stored(older):
            remembered.setdefault(f"first key of {key}", older)
    key = remembered.get(f"first key of {key}", key)
    files = case.server_files or remembered.get(f"last files of {key}")
    if files is None:
        return key
    remembered[f"last files of {key}"] = files
    return key if remembered.setdefault(f"first files of {key}", files) == files else joined_key(key, files)


def _key(case: Case, behaviour: str, version: str, identity: Identity, loaded: Loaded | None) -> str:
    documents = loaded.documents if loaded else []
    parts = [behaviour, version, identity.weights]
    if case.settings["timing"]:
        # A timing is of the whole set of prompts, so it cannot be extended.
        parts.append(text_key([document.key for document in documents]))
    elif case.backend.stops_at_until and documents:
        parts.append(text_key(documents[0].prompts[0].stops))
    if loaded and loaded.encoding:
        parts.append(loaded.encoding)
    return joined_key(*parts)
