import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.kit import make_tiny_models

# Before anything imports Ray or datasets: no address discovery, usage report or download count leaves the machine.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="off",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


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
