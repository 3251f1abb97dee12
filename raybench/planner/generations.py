"""The key under which a case's samples are stored."""

from collections.abc import Callable

from raybench.engines.protocol import Identity
from raybench.keys import joined_key, text_key
from raybench.planner import migrations
from raybench.planner.case import Case
from raybench.planner.migrations import ENDS_WHEN_FULL as ENDS_WHEN_FULL
from raybench.planner.migrations import Overruns as Overruns
from raybench.store.marker import Marker
from raybench.tasks.protocol import Loaded


def key_of(
    case: Case,
    identity: Identity,
    loaded: Loaded | None,
    marker: Marker,
    tell: Callable[[str], object] = lambda _: None,
    *,
    shortcuts: bool = True,
) -> str:
    """The key before any salt. It may add to the marker's notes, and `tell` of stored samples that it passes over."""
    of_documents, version = _of_documents(case, loaded), case.backend.version_for(case.settings, identity.version)
    key = joined_key(case.behaviour, version, identity.weights, *of_documents)
    former = migrations.former_key(case, identity, of_documents, marker, shortcuts=shortcuts)
    if former and (not former.fault or marker.notes.former.get(key) == former.key):
        # Cases that are equivalent today may each have samples of their own. New ones borrow the first's.
        if not marker.has_samples(key):
            marker.notes.former.setdefault(key, former.key)
        return former.key
    if former and not marker.has_samples(key):
        tell(f"some samples of an earlier release are wrong, and are generated again: {former.fault}.")
    return marker.notes.stored_key(key, case.files_key)


def _of_documents(case: Case, loaded: Loaded | None) -> list[str]:
    documents = loaded.documents if loaded else []
    parts = []
    if case.settings["timing"]:
        # A timing is of the whole set of prompts, so it cannot be extended.
        parts.append(text_key([document.key for document in documents]))
    elif case.backend.takes_text and documents:
        parts.append(text_key(documents[0].prompts[0].stops))
    if loaded and loaded.encoding:
        parts.append(loaded.encoding)
    return parts
