"""A model's inputs as samples must fit them, and the names that they go by."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from regression.core import pairing
from regression.core.errors import DataError, SettingsError, suggest
from regression.core.result import Array, TensorSpec
from regression.frontends.description import FilePort, shape_text
from regression.samples.conform import Shape, Target, conform
from regression.samples.flat import untyped

ModelPort = FilePort | TensorSpec


class Inputs:
    """A model's inputs, those that samples may leave out, and the other names that they go by."""

    def __init__(
        self,
        ports: Sequence[ModelPort],
        shapes: Mapping[str, Sequence[int]] | None,
        optional: Collection[str],
        aliases: Mapping[str, str] | None,
        channels_last: bool | list[str] = False,
    ) -> None:
        self.optional, self._aliases = optional, aliases or {}
        self.required = [port.name for port in ports if port.name not in optional]
        self.targets: dict[str, Target] = {}
        named = channels_last if isinstance(channels_last, list) else []
        for port in ports:
            shape, dtype = tuple((shapes or {}).get(port.name, port.shape)), np.dtype(port.dtype)
            if port.name in named and len(shape) < 3:
                raise SettingsError(
                    f"`channels_last` names {port.name!r}, whose shape {shape_text(shape)} has none."
                )
            moved = channels_last is True and port.name not in optional and _takes_channels_first(shape)
            quantization = port.quantization if isinstance(port, FilePort) else None
            codes = None if quantization is None else quantization.dtype if dtype.kind == "f" else dtype
            self.targets[port.name] = Target(port.name, shape, dtype, codes, moved or port.name in named)
        for name in named:
            if name not in self.targets:
                raise SettingsError(
                    f"`channels_last` names {name!r}, which is no input. {suggest(name, self.targets)}"
                )

    def find(self, key: str) -> Target | None:
        name = pairing.pair([key], self.targets, stated=self._aliases).get(key)
        return None if name is None else self.targets[name]

    def pair(self, keys: Collection[str], where: str, complete: bool = True) -> dict[str, Target]:
        found = {key: target for key in keys if (target := self.find(key))}
        names = [target.name for target in found.values()]
        missing = [name for name in self.required if name not in names] if complete else []
        unknown = [key for key in keys if key not in found]
        if unknown or missing or len(set(names)) < len(names):
            problem = "One input is given twice."
            if unknown:
                problem = f"{unknown[0]!r} is not one of them. {suggest(unknown[0], self.targets)}"
            elif missing:
                problem = f"{missing[0]!r} is missing."
            raise DataError(
                f"{where} has {list(keys)}; the model's inputs are {list(self.targets)}. {problem}"
            )
        return found

    def conformed(self, given: Mapping[str, Any], where: str, complete: bool = True) -> dict[str, Array]:
        """Arrays or lists from Python, stacked and under the model's names."""
        return {
            target.name: _conformed(given[key], target, f"{where}, for {key!r},")
            for key, target in self.pair([str(key) for key in given], where, complete).items()
        }


def _conformed(given: Any, target: Target, where: str) -> Array:
    try:
        values = np.asarray(given)
    except ValueError:
        shapes = dict.fromkeys(shape_text(getattr(each, "shape", ["?"])) for each in given)
        raise DataError(f"{where} has samples of different shapes: {', '.join(shapes)}.") from None
    first = given
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if (
        isinstance(given, list | tuple)
        and len({getattr(each, "dtype", np.dtype("O")).kind for each in given}) > 1
    ):
        raise DataError(f"{where} mixes samples of different types. Give them all in one.")
    is_plain = type(first) is int and values.dtype.kind in "iuf"
    return conform(untyped(values, target, where) if is_plain else values, target, where)


def _takes_channels_first(shape: Shape) -> bool:
    return len(shape) > 2 and (shape[1] in (1, 3) or shape[-1] not in (1, 3))
