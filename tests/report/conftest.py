from tests.analysis.conftest import command, papers, stores

__all__ = ["command", "papers", "stores"]
