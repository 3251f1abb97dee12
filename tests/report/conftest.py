from tests.analysis.conftest import command, papers, stores
from tests.report.pages import browser, page, phone, report

__all__ = ["browser", "command", "page", "papers", "phone", "report", "stores"]
