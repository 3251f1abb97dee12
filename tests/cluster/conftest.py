import contextlib
import os
import shutil
import tempfile
from unittest import mock

import pytest

from raybench.cluster import connection


class Nodes:
    """A real Ray cluster on loopback: a head with no devices, and workers with logical ones."""

    def __init__(self):
        from ray.cluster_utils import Cluster

        self._folders = []
        self.cluster = Cluster(initialize_head=False)
        self.add(include_dashboard=False)
        self.address = self.cluster.address

    def add(self, devices=0, env=None, **options):
        self._folders.append(tempfile.mkdtemp(prefix="rb", dir="/tmp"))
        kinds = {"num_gpus": devices, "resources": {"NPU": devices} if devices else {}}
        with mock.patch.dict(os.environ, env or {}):
            return self.cluster.add_node(
                num_cpus=0, object_store_memory=80 * 2**20, temp_dir=self._folders[-1], **kinds | options
            )

    def remove(self, node):
        self.cluster.remove_node(node, allow_graceful=False)

    def close(self):
        self.cluster.shutdown()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def started_nodes(folder):
    (folder / "ray").mkdir()
    # Where Ray notes the address that `auto` would join.
    with mock.patch.dict(os.environ, RAY_TMPDIR=str(folder)), connection.local_only():
        started = Nodes()
        try:
            yield started
        finally:
            started.close()


@pytest.fixture
def nodes(tmp_path):
    with started_nodes(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    """A head and two workers of four devices, for tests that leave as many as they found."""
    with started_nodes(tmp_path_factory.mktemp("nodes")) as started:
        yield started, [started.add(4), started.add(4)]
