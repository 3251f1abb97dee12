"""A pool whose actors are threads of the test's own process, so that a sweep needs no Ray."""

import concurrent.futures
import contextlib
import pickle
import socket
from unittest import mock

from raybench import api
from raybench.cluster import actor
from raybench.cluster.nodes import Node, Nodes
from tests.kit.forked_scorers import scorers_forked


def _sent(value):
    """As on Ray, neither side sees the other's objects."""
    return pickle.loads(pickle.dumps(value))


class ThreadActor:
    def __init__(self, spec):
        self._actor = actor.EngineActor(_sent(spec))
        self._calls = concurrent.futures.ThreadPoolExecutor(1)

    def send(self, order):
        self.call = self._calls.submit(self._actor.exchange, _sent(order))

    def report(self):
        return _sent(self.call.result())

    def has_process(self):
        return True

    def stop(self, *, gently):
        # A thread cannot be killed, so an engine that hangs is left behind.
        self.call = self._calls.submit(self._actor.close, wait_s=5 if gently else 0)
        self._calls.shutdown(wait=False)


class ThreadPool:
    is_remote = False

    def __init__(self, resources, cores=5):
        self._resources, self._cores, self._actors = resources, cores, []

    def connect(self, widest, *, is_rehearsal):
        devices = {"CPU": max(self._cores, widest * (self._resources.engines or 1))}
        self.nodes = Nodes([Node("here", socket.gethostname(), devices, free=devices)], self._resources, can_grow=False)

    def start(self, spec, node_id):
        self._actors.append(ThreadActor(spec))
        return self._actors[-1]

    def wait(self, actors, timeout_s):
        concurrent.futures.wait([each.call for each in actors], timeout_s, concurrent.futures.FIRST_COMPLETED)
        return [each for each in actors if each.call.done()]

    def refresh(self):
        pass

    def demand(self, engines):
        pass

    def close(self):
        concurrent.futures.wait([each.call for each in self._actors])


@contextlib.contextmanager
def engines_in_process():
    with (
        mock.patch.object(api, "pool_for", lambda sweep, address: ThreadPool(sweep.resources)),
        mock.patch.object(actor, "keep_from_the_collector", lambda: None),
        # No test cuts the power, and waiting for the disk would take a quarter of these tests' time.
        mock.patch("os.fsync", lambda descriptor: None),
        scorers_forked(),
    ):
        yield
