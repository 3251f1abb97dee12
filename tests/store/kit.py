"""What the tests of `merge` and `rm` share."""

import contextlib
import errno
import itertools
import shutil
from unittest import mock

import pyarrow.fs
import pyarrow.parquet as pq

import raybench
from raybench.store.files import Files

SAMPLE_COLUMNS = ["case_id", "doc_id", "text", "output_ids", "nfe", "score", "error", "run_id"]


def infill(thresholds=(0.3, 0.9), **settings):
    """A sweep that needs no lm-eval."""
    sweep = {"backend": "simulated", "dataset_name": "infill", "dataset_limit": 4, "resources": {"engines": 1}}
    return sweep | {"grid": {"accept_threshold": list(thresholds)}} | settings


def generated(sweep, store, **options):
    return raybench.run(sweep, store, **options).runs()[-1]["samples_generated"]


def bytes_of(folder):
    """Every file with its content, and every folder."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rows_on_disk(store, table="samples"):
    return [row for path in sorted(store.glob(f"{table}/*")) for row in pq.read_table(path).to_pylist()]


def temporaries(store):
    """One among the locks may be a rival's, and stays."""
    return [path for path in store.rglob("*.tmp") if path.parent.name != "locks"]


def contents(store):
    """All that readers give of each sweep. It fails if they find that anything is lost."""
    found = {}
    for sweep in [None, "all", *(entry["id"] for entry in raybench.open_results(store).sweeps())]:
        results = raybench.open_results(store, sweep=sweep)
        samples = results.samples(columns=SAMPLE_COLUMNS).to_pylist()
        found[sweep] = results.cases().to_pylist(), samples, results.runs(), results.record()
        assert not results.losses
    return found


class _Watched:
    def __init__(self, filesystem, before_change):
        self._filesystem, self._before_change = filesystem, before_change

    def __getattr__(self, name):
        if name in ("create_dir", "open_output_stream", "move", "delete_file"):
            self._before_change()
        return getattr(self._filesystem, name)


@contextlib.contextmanager
def before_each_change(callback):
    """Calls it before each operation that changes a store's files."""
    opened = Files.__init__

    def open_watched(files, location):
        opened(files, location)
        assert isinstance(files._fs, pyarrow.fs.LocalFileSystem)
        files._fs = _Watched(files._fs, callback)

    with mock.patch.object(Files, "__init__", open_watched):
        yield


def states_if_killed(command, store):
    """Runs the command. Returns a copy of the store for each moment at which a kill could have ended it."""
    states = []

    def copy():
        if store.exists() and (not states or bytes_of(store) != bytes_of(states[-1])):
            states.append(shutil.copytree(store, store.with_name(f"killed-{len(states)}")))

    with before_each_change(copy):
        assert command().status == 0
    return states


def failing_operation(number):
    """Within this, the operation with this number fails as on a full disk. The others work."""
    numbers = itertools.count()

    def fail():
        if next(numbers) == number:
            raise OSError(errno.ENOSPC, "No space left on device")

    return before_each_change(fail)
