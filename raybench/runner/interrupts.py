"""Ctrl-C, SIGTERM and a closed terminal, held back until the store is in order."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """Each signal raises `KeyboardInterrupt`. Within `deferred` the first one waits for `check`."""

    def __init__(self) -> None:
        self._count = 0
        self._deferring = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.getsignal(number) for number in _SIGNALS}
            if self._previous[signal.SIGHUP] == signal.SIG_IGN:
                del self._previous[signal.SIGHUP]  # under `nohup`
            self.install()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def install(self) -> None:
        """Call again after `ray.init`, which takes SIGTERM for itself."""
        for number in self._previous:
            signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        self._count += 1
        if not self._deferring or self._count > 2:  # `make` and `timeout` can deliver one Ctrl-C twice
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def check(self) -> None:
        if self._count:
            raise KeyboardInterrupt
