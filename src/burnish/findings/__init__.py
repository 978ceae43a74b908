"""What a run's figures say is wrong with it, in plain words."""

from burnish.findings.rules import Finding, find

__all__ = ["Finding", "find"]
