import contextlib
import gc
import logging
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.kit import make_tiny_models
from tests.kit.in_process import engines_in_process
from tests.kit.workbench import ROOT, Workbench

# Before anything imports Ray or datasets: no address discovery, usage report or download count leaves the machine.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="off",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
)

# The scripted backend, for this process and for every actor and command that it starts.
_SITE = [str(ROOT / "tests/kit/site"), str(ROOT)]
sys.path.append(_SITE[0])
os.environ["PYTHONPATH"] = os.pathsep.join([*_SITE, *filter(None, [os.environ.get("PYTHONPATH")])])
os.environ.pop("RAY_ADDRESS", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


# Workers take whole files in order. These go first, so that no worker is left alone with one of them at the end.
_LONGEST = ("test_installs.py", "test_docs.py", "test_command.py", "test_scores.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _LONGEST.index(item.path.name) if item.path.name in _LONGEST else len(_LONGEST))


def pytest_collection_finish():
    gc.freeze()  # else every full collection would walk torch, transformers and lm-eval


def _folder(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable]).resolve()


@pytest.fixture(scope="session")
def outside_data():
    return _folder("RAYBENCH_TEST_DATA", "the folder of outside data")


@pytest.fixture(scope="session")
def diffulex_checkout():
    return _folder("DIFFULEX_CHECKOUT", "a checkout of Diffulex")


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """A folder with the random checkpoints dream, sdar, llada and fast_dllm_v2."""
    folder = tmp_path_factory.mktemp("tiny-models")
    make_tiny_models.main(folder)
    return folder


@pytest.fixture
def published(tmp_path):
    """Writes a tiny checkpoint with a published model's awkward traits, and gives the settings that name it."""

    def write(family, **changes):
        folder = Path(tempfile.mkdtemp(prefix=family, dir=tmp_path))
        shape = make_tiny_models.like_published(family, **changes)
        return {"model_path": make_tiny_models.write(folder, family, shape), "model_name": family}

    return write


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


@pytest.fixture(scope="module")
def warm_ray():
    """One real Ray for a whole test module, which `raybench.run` joins. Starting one takes seconds."""
    from raybench.cluster import connection

    with connection.embedded(cpus=5, logical={}):
        yield


@pytest.fixture
def in_process(request):
    """Runs and searches of this process put their engines on threads, unless the test also asks for `warm_ray`."""
    with contextlib.nullcontext() if "warm_ray" in request.fixturenames else engines_in_process():
        yield


@pytest.fixture(autouse=True)
def _plain_logging():
    """The command line takes the logger over, and `caplog` needs it back."""
    yield
    logger = logging.getLogger("raybench")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
