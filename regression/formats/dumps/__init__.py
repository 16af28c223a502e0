"""Tensor dumps: PyPTO's, other tools' files, and any stage's own. `docs/formats.md` describes the forms."""

from regression.formats.dumps.difference import diff
from regression.formats.dumps.extraction import extract
from regression.formats.dumps.pypto import read_pypto
from regression.formats.dumps.saving import save
from regression.formats.dumps.sets import read

__all__ = ["diff", "extract", "read", "read_pypto", "save"]
