from tests.analysis.conftest import command

__all__ = ["command"]
