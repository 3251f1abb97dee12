"""The key under which a case's samples are stored."""

from collections.abc import Callable

from raybench.engines.protocol import Identity
from raybench.keys import joined_key, text_key
from raybench.planner import known_faults, migrations
from raybench.planner.case import Case
from raybench.planner.migrations import ENDS_WHEN_FULL as ENDS_WHEN_FULL
from raybench.planner.migrations import Overruns as Overruns
from raybench.store.marker import Marker
from raybench.tasks.protocol import Loaded

_WRONG = "some samples of an earlier release are wrong, and are generated again: {}."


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
    former = migrations.former_key(case, identity, of_documents, key, marker, shortcuts=shortcuts)
    if former and (not former.fault or marker.notes.former.get(key) == former.key):
        # Cases that are equivalent today may each have samples of their own. New ones borrow the first's.
        if not marker.has_samples(key):
            marker.notes.former.setdefault(key, former.key)
        key = former.key
        if former.notice:
            tell(former.notice)
    elif former and not marker.has_samples(key):
        tell(_WRONG.format(former.fault))
    key = _with_inputs(case, key, marker, tell)
    # Once corrected, the samples count even if the wrong ones are removed.
    if key in marker.notes.corrected:
        return marker.notes.corrected[key]
    if fault := known_faults.fault_of(case, loaded, key, marker):
        tell(_WRONG.format(fault))
        return marker.notes.corrected.setdefault(key, joined_key(key, "corrected"))
    return key


def _with_inputs(case: Case, key: str, marker: Marker, tell: Callable[[str], object]) -> str:
    """The key for a server's files and program as they are now."""
    notes = marker.notes
    key = notes.former.get(key, key)
    inputs = f"{case.files_key or ''} {text_key(case.program) if case.program else ''}".rstrip()
    migrations.renew_inputs(case, key, inputs, marker)
    before, now = notes.stored_key(key, None), notes.stored_key(key, inputs)
    if before != now and marker.has_samples(before) and not marker.has_samples(now):
        tell("a server's program, or a file that it is given, has changed. Its samples are generated again.")
    return now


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
