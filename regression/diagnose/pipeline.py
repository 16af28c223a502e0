"""From a mismatch between two stages to the nodes at fault, their causes and their reproducers.

Each step reads what the one before returned, and changes none of it:

    evidence    runs the stage again, with dumps
    location    finds the tensors that are wrong on their own account
    explainers  name their causes
    cutting     narrows a range of nodes to one, by taking these steps on parts of the model
    wording     writes the entries and the lines
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from regression.core import process
from regression.core.compare import Rule
from regression.core.entry import DivergenceEntry
from regression.diagnose import causes, evidence, explainers, location, reproducer, wording
from regression.diagnose.causes import Cause
from regression.diagnose.cutting.cuts import Budget
from regression.diagnose.cutting.narrowing import Narrowed, narrow
from regression.diagnose.evidence import Mismatch
from regression.formats.dumps.saving import plain
from regression.model import Model

_MOST_REPRODUCERS = 4
_NEVER_NOISE = causes.INTEGRATION | {Cause.ATTRIBUTE, Cause.MISSING_CLAMP, Cause.MISSING_BIAS}


@dataclass(frozen=True)
class Diagnosis:
    """`divergences` are in graph order. `lines` are for the failure message."""

    divergences: list[DivergenceEntry] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    @property
    def names_a_mistake(self) -> bool:
        """Whether the first cause is one that no amount of quantisation noise could give."""
        return bool(self.divergences) and not _NEVER_NOISE.isdisjoint(self.divergences[0]["causes"])


def explain(
    model: Model,
    mismatch: Mismatch,
    *,
    rule: Rule | None = None,
    budget: Budget | None = None,
    folder: Path | None = None,
    case: Mapping[str, Any] | None = None,
) -> Diagnosis:
    """Say where and why a stage differs from its reference. It never raises.

    Nodes within `rule` are left out while any is beyond it. The model is cut and built again only with a
    `budget`. Reproducers go below `folder`, with the backend settings of `case`.
    """
    stops: list[str] = []
    with _contained(stops, "Diagnosis"), contextlib.ExitStack() as cuts:
        inquiry = location.locate(evidence.gather(model, mismatch), rule)
        for explainer in explainers.EXPLAINERS:
            with _contained(stops, "A search for causes"):
                inquiry = explainers.ask(explainer, inquiry)
        narrowed = Narrowed(inquiry)
        if budget and inquiry.divergences:
            with _contained(stops, "Cutting the model"):
                narrowed = narrow(inquiry, budget, cuts)
        entries = wording.entries(narrowed)
        lines = list(wording.lines(narrowed, entries, mismatch.stage))
        if folder is not None:
            with _contained(stops, "Writing a reproducer"):
                lines += _write_reproducers(narrowed, entries, folder, case or {})
        return Diagnosis(entries, [*stops, *lines])
    return Diagnosis(lines=stops)


@contextlib.contextmanager
def _contained(stops: list[str], step: str) -> Iterator[None]:
    """The mismatch is the result, and no error here may take its place."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        if process.debugging():
            raise
        stops.append(f"{step} stopped: {type(error).__name__}: {error}")


def _write_reproducers(
    narrowed: Narrowed, entries: list[DivergenceEntry], folder: Path, case: Mapping[str, Any]
) -> Iterator[str]:
    """One for the first node of each known cause, and for each node whose cause is unknown."""
    first_of_its_kind: dict[object, int] = {}
    for index, divergence in enumerate(narrowed.divergences):
        first_of_its_kind.setdefault(divergence.causes or index, index)
    for number, index in enumerate(list(first_of_its_kind.values())[:_MOST_REPRODUCERS], 1):
        entry, inquiry, divergence = entries[index], narrowed.whole, narrowed.divergences[index]
        name = "range" if divergence.is_range else plain(entry["node"])[:40]
        home = folder / f"{entry['stage']}-{number}-{name}"
        if index == 0 and narrowed.alone:
            inquiry, divergence = narrowed.alone, narrowed.alone.divergences[0]
        is_cut = inquiry is narrowed.alone
        command = reproducer.write(home, inquiry, divergence, case, wording.summary(entry), is_cut=is_cut)
        entry["reproducer"] = str(home)
        yield f"Reproducer: {process.show(command)}"
        if is_cut:
            yield f"The node as a model file: {home / reproducer.file_name(inquiry.model)}"
