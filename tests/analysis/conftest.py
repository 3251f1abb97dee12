from functools import partial

import pytest

from tests.analysis.stores import invoke, make_stores


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return partial(invoke, capsys)


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    return make_stores(tmp_path_factory.getbasetemp() / "stores")
