"""Runs a short copy of a job twice, clean and under seeded faults, and compares the two."""

from unbroken.launch.drill.faults import FAULTS
from unbroken.launch.drill.session import Report, drill

__all__ = ["FAULTS", "Report", "drill"]
