"""The key under which a case's samples are stored."""

from raybench.engines.protocol import Identity
from raybench.keys import joined_key, text_key
from raybench.planner.case import Case
from raybench.tasks.protocol import Loaded


def base_key(case: Case, identity: Identity, loaded: Loaded | None) -> str:
    documents = loaded.documents if loaded else []
    parts = [case.behaviour, identity.version, identity.weights]
    if case.settings["timing"]:
        # A timing is of the whole set of prompts, so it cannot be extended.
        parts.append(text_key([document.key for document in documents]))
    elif case.backend.stops_at_until and documents:
        parts.append(text_key(documents[0].prompts[0].until))
    return joined_key(*parts)


def salted(key: str, salts: dict[str, str]) -> str:
    """Discarding samples gives their key a salt. The old ones stay for the earlier sweeps that show them."""
    return joined_key(key, salts[key]) if key in salts else key
