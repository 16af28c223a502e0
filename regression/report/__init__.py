"""How verdicts are shown: terminal, JSON, JUnit, Markdown and HTML."""

from regression.report.store import read

__all__ = ["read"]
