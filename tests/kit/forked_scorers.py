"""Task workers that are forked from a process which has imported lm-eval. That saves two seconds for each.

They are still real processes, each new, with the environment and the folder that the pool would give them.
"""

import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from unittest import mock

from raybench.tasks import pool

_CONTEXT = multiprocessing.get_context("forkserver")


def _work(connection, environment, folder):
    from raybench.tasks import worker

    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for module in ("huggingface_hub.constants", "datasets.config"):  # they read the environment when imported
        importlib.reload(sys.modules[module])
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    worker.serve(connection)


class _Forked:
    """As much of `subprocess.Popen` as the pool uses."""

    def __init__(self, command, *, pass_fds, env, **_):
        _CONTEXT.set_forkserver_preload([__name__, "raybench.tasks.harness", "raybench.tasks.worker"])
        with mock.patch.dict(os.environ, pool._ENVIRONMENT):
            forkserver.ensure_running()
        with Connection(os.dup(pass_fds[0])) as connection:
            self._process = _CONTEXT.Process(target=_work, args=(connection, env, os.getcwd()))
            self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self):
        self._process.kill()  # in case it was signalled before it had a group of its own
        self._process.join()
        return self._process.exitcode


def scorers_forked():
    return mock.patch.object(pool, "subprocess", mock.Mock(Popen=_Forked, DEVNULL=subprocess.DEVNULL))
