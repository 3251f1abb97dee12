"""The key under which a case's samples are stored."""

from raybench.engines.protocol import Identity
from raybench.keys import text_key
from raybench.planner.case import Case
from raybench.tasks.protocol import Loaded


def base_key(case: Case, identity: Identity, loaded: Loaded | None) -> str:
    documents = loaded.documents if loaded else []
    if case.settings["timing"]:
        # A timing is of the whole set of prompts, so it cannot be extended.
        return case.generation_key(identity, [document.key for document in documents])
    if case.backend.stops_at_until:
        return case.generation_key(identity, documents and documents[0].prompts[0].until)
    return case.generation_key(identity)


def salted(key: str, salts: dict[str, str]) -> str:
    """Discarding samples gives their key a salt. The old ones stay for the earlier sweeps that show them."""
    return text_key(key, salts[key]) if key in salts else key
