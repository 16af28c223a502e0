"""What to run: case files, project defaults and cases made in Python."""

from regression.verdict.cases.case import Case, merged
from regression.verdict.cases.finding import FILE_NAME, find, require_usable
from regression.verdict.cases.reading import from_argument, read

__all__ = ["FILE_NAME", "Case", "find", "from_argument", "merged", "read", "require_usable"]
