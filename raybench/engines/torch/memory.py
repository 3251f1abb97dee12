"""The results of forwards that another case of the same document may still ask for."""

from collections import OrderedDict
from collections.abc import Hashable

from raybench.engines.torch.states import Result, State

# A key holds the tokens of its state, and a result has a few Python objects besides its tensors.
_TOKEN_BYTES, _ENTRY_BYTES = 8, 2048


class Memory:
    """Holds up to `limit_bytes`, and drops first what was used longest ago."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._used_bytes = 0
        self._entries: OrderedDict[tuple[Hashable, Hashable], tuple[Result, int]] = OrderedDict()

    def get(self, document: Hashable, state: State) -> Result | None:
        key = (document, state.key)
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, document: Hashable, state: State, result: Result) -> None:
        size = result.nbytes + _TOKEN_BYTES * (state.start + len(state.tokens)) + _ENTRY_BYTES
        if size > self._limit_bytes:
            return
        self._entries[document, state.key] = result, size
        self._used_bytes += size
        while self._used_bytes > self._limit_bytes:
            self._used_bytes -= self._entries.popitem(last=False)[1][1]

    def forget(self, document: Hashable) -> None:
        for key in [key for key in self._entries if key[0] is document]:
            self._used_bytes -= self._entries.pop(key)[1]

    def clear(self) -> None:
        self._entries.clear()
        self._used_bytes = 0
