"""Content keys: hashes of canonical JSON. Stores hold them, so their recipe never changes."""

import hashlib
import json
from typing import Any

_VERSION = b"raybench-1"
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str).encode


def _hash(parts: tuple[Any, ...]) -> bytes:
    return hashlib.blake2b(_encode(parts).encode(), digest_size=8, person=_VERSION).digest()


def text_key(*parts: Any) -> str:
    """Sixteen hex digits that depend on the parts' content alone."""
    return _hash(parts).hex()


def joined_key(*keys: str) -> str:
    """A key of other keys and names, which need no encoding."""
    return hashlib.blake2b("\0".join(keys).encode(), digest_size=8, person=_VERSION).hexdigest()


def int_key(*parts: Any) -> int:
    """The same as a non-negative int64, for keys that are stored with every sample, and for seeds."""
    return int.from_bytes(_hash(parts), "big") >> 1
