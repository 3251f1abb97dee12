"""The key under which a case's samples are stored."""

from collections.abc import Callable

from raybench.engines.protocol import Identity
from raybench.keys import joined_key, text_key
from raybench.planner import migrations
from raybench.planner.case import Case
from raybench.store.key_notes import KeyNotes
from raybench.tasks.protocol import Loaded


def key_of(
    case: Case,
    identity: Identity,
    loaded: Loaded | None,
    notes: KeyNotes,
    is_stored: Callable[[str], bool] = lambda _: False,
    *,
    shortcuts: bool = True,
) -> str:
    """The key before any salt. It may add to the store's `notes`."""
    rest = [identity.weights, *_of_documents(case, loaded)]
    key = joined_key(case.behaviour, case.backend.version_for(case.settings, identity.version), *rest)
    if former := migrations.former_key(case, shortcuts=shortcuts):
        older = joined_key(former.behaviour, former.version, *rest)
        if is_stored(older):
            notes.former.setdefault(key, older)
    return notes.stored_key(key, case.server_files)


def _of_documents(case: Case, loaded: Loaded | None) -> list[str]:
    documents = loaded.documents if loaded else []
    parts = []
    if case.settings["timing"]:
        # A timing is of the whole set of prompts, so it cannot be extended.
        parts.append(text_key([document.key for document in documents]))
    elif case.backend.stops_at_until and documents:
        parts.append(text_key(documents[0].prompts[0].stops))
    if loaded and loaded.encoding:
        parts.append(loaded.encoding)
    return parts
