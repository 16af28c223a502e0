"""How verdicts are shown: terminal, JSON, JUnit, Markdown and HTML."""

from regression.report.store import read, withdraw, write

__all__ = ["read", "withdraw", "write"]
