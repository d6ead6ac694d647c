"""Tests a kernel against a reference, with cases that come from its signature."""

from ferrule.testing.checking import Report, check
from ferrule.testing.comparing import CheckError

__all__ = ["CheckError", "Report", "check"]
