from tests.analysis.conftest import command, stores

__all__ = ["command", "stores"]
