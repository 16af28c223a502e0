"""The settings that a search varies, and where they go in a case."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regression.model import chips
from regression.model.options import Chip, ChipTable, ModelOptions
from regression.verdict.cases import Case, merged


@dataclass(frozen=True)
class Tuning:
    """`choices` are keys of the case or of its chip. `wide` are the nodes that `key` lists."""

    choices: Mapping[str, Any] = field(default_factory=dict)
    key: str | None = None
    wide: tuple[str, ...] = ()

    def choosing(self, choice: Mapping[str, Any]) -> Tuning:
        return dataclasses.replace(self, choices=merged(self.choices, choice))

    def widening(self, nodes: Sequence[str]) -> Tuning:
        return dataclasses.replace(self, wide=(*self.wide, *nodes))

    def narrowing(self, nodes: Sequence[str]) -> Tuning:
        return dataclasses.replace(self, wide=tuple(node for node in self.wide if node not in nodes))

    def changes(self, case: Case, platform: str) -> dict[str, Any]:
        """The tables to merge into the case. They leave its other platforms as they are."""
        tables: dict[str, Any] = {}
        own_table = case.tables.get("platform", {}).get(platform, {})
        for key, value in self._case_keys(case.settings_on(platform)).items():
            if len(case.known_platforms) > 1 or key in own_table:
                tables.setdefault("platform", {platform: {}})[platform][key] = value
            else:
                tables[key] = value
        if keys := self._chip_keys(chips.resolve(platform, case.settings.chips)):
            tables["chips"] = {platform: keys}
        return tables

    def _case_keys(self, current: ModelOptions) -> dict[str, Any]:
        chosen = {key: value for key, value in self.choices.items() if key not in ChipTable.defaults}
        keys = {key: value for key, value in chosen.items() if value != getattr(current, key, None)}
        if self.key and set(self.wide) != set(getattr(current, self.key)):
            keys[self.key] = list(self.wide)
        return keys

    def _chip_keys(self, current: Chip) -> dict[str, Any]:
        chosen = {key: value for key, value in self.choices.items() if key in ChipTable.defaults}
        # An option replaces that of the chip's base whole, even where it is a table.
        wanted = merged(current.options, chosen.pop("options", {}))
        keys = {
            key: value for key, value in chosen.items() if value != getattr(current.number_format, key, None)
        }
        if options := {name: value for name, value in wanted.items() if value != current.options.get(name)}:
            keys["options"] = options
        return keys


def leaves(tables: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value of nested tables, with the keys that lead to it."""
    for key, value in tables.items():
        if isinstance(value, Mapping):
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value
