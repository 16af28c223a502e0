"""The limits that hold a case on one platform and board, with the defaults that its build calls for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from regression.core.compare import Rule, Tolerance
from regression.core.compare.tolerance import GOOD_SNR_DB
from regression.formats.mlf.limits import Limits
from regression.model.workspace import Workspace
from regression.verdict.cases.case import Case, merged, table_at
from regression.verdict.cases.settings import BOUNDARIES, SampleLimit

_DEFAULT_SNR_DB = {"float": 80, "fixed": GOOD_SNR_DB}


def _default_rule(boundary: str) -> Rule:
    return Rule(min_snr_db=_DEFAULT_SNR_DB[boundary]) if boundary in _DEFAULT_SNR_DB else Rule(exact=True)


class CaseLimits:
    def __init__(
        self, case: Case, platform: str, device: str, workspace: Workspace, is_quantized: Callable[[], bool]
    ) -> None:
        """`is_quantized` says whether the model file is, and is asked only once it has been opened."""
        self._case, self._platform, self._device = case, platform, device
        self._workspace, self._is_quantized = workspace, is_quantized
        self._tables = case.limit_tables(platform, device)
        self.samples: dict[str, SampleLimit] = {}
        for table in self._tables.values():
            self.samples |= table.samples

    def budgets(self, stage: str) -> dict[str, float]:
        tables = (table.budgets.get(stage, {}) for table in self._tables.values())
        return {counter: budget for table in tables for counter, budget in table.items()}

    def mlf(self) -> Limits:
        table: dict[str, Any] = {}
        for path in self._tables:
            table = merged(table, table_at(self._case.tables, (*path, "mlf")) or {})
        return Limits.parse(table, "[mlf]")

    @property
    def stays_float(self) -> bool:
        """Whether the build runs a float model as it is, so that `float` is a close reference for layers."""
        return bool(self._workspace.built and self._workspace.built.stays_float)

    def tables(self, boundary: str) -> list[Tolerance]:
        """As they were stated, the most general first."""
        return self._case.tolerances(boundary, self._platform, self._device)

    def tolerance(
        self, boundary: str, reference: str | None = None, only_shown: Sequence[str] = ()
    ) -> Tolerance:
        """A later stage that is held to `float` takes the place of `fixed`, and what it leaves unstated.

        Outputs that are `only_shown` have no default SNR against `float`.
        """
        own = self.tables(boundary)
        built = self._workspace.built
        if built and built.rtol and boundary in ("csim", "hardware") and reference != "float":
            return Tolerance.combine(own, Rule(rtol=built.rtol))
        if boundary == "golden" and self.stays_float:  # Its last bits vary with the core and the compiler.
            return Tolerance.combine(own, _default_rule("float"))
        if reference != "float" and boundary != "fixed":
            return Tolerance.combine(own, _default_rule(boundary))
        if boundary == "fixed":
            found, stays_float = Tolerance.combine(own, _default_rule("fixed")), False
        else:
            stays_float = self.stays_float or bool(self._case.settings.archive and not self._is_quantized())
            inherited = self.tables("fixed")
            fixed = Tolerance.combine(inherited, _default_rule("float" if stays_float else "fixed"))
            found = Tolerance.combine([fixed.without_value_limits(), *own], default=fixed)
            own = [*inherited, *own]
        is_stated = any(table.limits() for table in own)
        return found if is_stated or stays_float else found.only_showing(only_shown)

    def in_golden(self, stage: str) -> Tolerance:
        """What holds a stage to its golden."""
        return self.tolerance("float" if stage == "float" else "golden")

    @property
    def measures_named(self) -> set[str]:
        """Those that some boundary limits."""
        return {name for boundary in BOUNDARIES for table in self.tables(boundary) for name in table.metrics}

    def states(self, *keys: str) -> bool:
        """Whether the case itself, and not the project's defaults, sets this key or path of keys."""
        return bool(self._tables_with(keys))

    def insists_on(self, *keys: str) -> bool:
        """A key that several platforms share may be meant for those that can apply it."""
        is_for_platform = any(path[:1] == ("platform",) for path in self._tables_with(keys))
        return is_for_platform or len(self._case.known_platforms) == 1

    def _tables_with(self, keys: tuple[str, ...]) -> list[tuple[str, ...]]:
        return [
            path for path in self._tables if table_at(self._case.own, (*path, *keys)) not in (None, {}, [])
        ]
