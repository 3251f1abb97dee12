from functools import partial

import pytest

from tests.analysis.stores import invoke, make_paper_stores, make_stores


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return partial(invoke, capsys)


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    return make_stores(tmp_path_factory.getbasetemp() / "stores")


@pytest.fixture(scope="session")
def papers(tmp_path_factory):
    return make_paper_stores(tmp_path_factory.getbasetemp() / "papers")
