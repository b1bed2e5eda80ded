"""One HTML page on one or more runs, which needs no network."""

from unbroken.tracking.report.page import RunRecord, page

__all__ = ["RunRecord", "page"]
