"""Tables of settings, checked against their annotations with messages that point at the key.

Every run reads these tables, and loading pydantic for them would take a seventh of a cached rerun.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sized
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

from regression.core.errors import SettingsError, suggest

REQUIRED = object()
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a text",
    list: "a list",
    dict: "a table",
}

# In `Annotated`, a function takes the value once its type fits. It returns it, or raises `ValueError`.
Check = Callable[[Any], Any]


class Before(NamedTuple):
    """In `Annotated`: a check that comes before that of the type, to take other forms of a value."""

    convert: Check


class Word(NamedTuple):
    """In `Annotated`: a text that stands for a value."""

    text: str
    value: object


def _requiring(holds: Callable[[Any], object], expected: str) -> Check:
    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"expected {expected}")
        return value

    return check


def _bounds(least: float, most: float) -> str:
    if least == most:
        return f"{least}"
    return f"at least {least}" if most == math.inf else f"from {least} to {most}"


def within(least: float, most: float = math.inf) -> Check:
    return _requiring(lambda number: least <= number <= most, _bounds(least, most))


def sized(least: int, most: float = math.inf) -> Check:
    def holds(value: Sized) -> bool:
        return least <= len(value) <= most

    return _requiring(holds, f"a length of {_bounds(least, most)}")


def matching(pattern: str, expected: str) -> Check:
    return _requiring(lambda text: re.fullmatch(pattern, text), expected)


def keys_from(known: Collection[str]) -> Check:
    def check(table: Mapping[str, Any]) -> Mapping[str, Any]:
        for key in table:
            if key not in known:
                raise ValueError(f"unknown key {key!r}. {suggest(key, known)}")
        return table

    return check


positive = _requiring(lambda number: number > 0, "more than 0")
not_empty = sized(1)
PositiveInt = Annotated[int, positive]
PositiveFloat = Annotated[float, positive]
NonNegativeInt = Annotated[int, within(0)]
NonNegativeFloat = Annotated[float, within(0)]


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Table:
    """An immutable TOML table with fixed keys. Nothing is coerced: `"3"` is no number, and `1` no boolean."""

    defaults: ClassVar[dict[str, Any]] = {}
    """Every key, with its default or `REQUIRED`. Each table gets a copy of a list or a dict."""
    ignores_unknown_keys: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.defaults = {}
        for owner in reversed(cls.__mro__):
            if owner is not Table:
                cls.defaults |= dict.fromkeys(inspect.get_annotations(owner), REQUIRED)
                cls.defaults |= {key: value for key, value in vars(owner).items() if key in cls.defaults}

    def __init__(self, **values: Any) -> None:
        vars(self).update(vars(self.parse(values, type(self).__name__)))

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        """`where` opens the message, such as a file's path or `[backends.csim]`."""
        try:
            table: Self = _checked(dict(values), cls, "")
        except MisfitError as error:
            raise SettingsError(f"{where}: {error}") from None
        return table

    @classmethod
    @functools.cache
    def annotations(cls) -> dict[str, Any]:
        return typing.get_type_hints(cls, include_extras=True)

    @classmethod
    def unchecked(cls, values: Mapping[str, Any]) -> Self:
        table = object.__new__(cls)
        defaults = {key: copy.copy(default) for key, default in cls.defaults.items() if key not in values}
        vars(table).update(defaults | dict(values), _stated=frozenset(values))
        return table

    def check_together(self) -> None:
        """Raises `ValueError` if keys that are each sound do not fit each other."""

    def states(self, key: str) -> bool:
        """Whether the key was given, even with the value of its default."""
        return key in vars(self)["_stated"]

    def changed(self, **values: Any) -> Self:
        """A copy with these values, which are not checked."""
        return self.unchecked({key: getattr(self, key) for key in self.defaults if self.states(key)} | values)

    def to_dict(self, keys: Collection[str] | None = None) -> dict[str, Any]:
        """As plain values, those of its keys, or of these `keys`, that differ from their defaults."""
        return {
            key: as_toml_values(getattr(self, key))
            for key, default in self.defaults.items()
            if (keys is None or key in keys) and getattr(self, key) != default
        }

    def __setattr__(self, key: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable, so {key!r} cannot be set.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and (type(self), self.to_dict()) == (type(other), other.to_dict())

    def __hash__(self) -> int:
        return hash(tuple(self.to_dict()))

    def __repr__(self) -> str:
        values = ", ".join(f"{key}={value!r}" for key, value in self.to_dict().items())
        return f"{type(self).__name__}({values})"


def as_toml_values(value: Any) -> Any:
    """Settings from Python, with tuples, paths and NumPy scalars as a TOML file would give them."""
    if isinstance(value, Table):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: as_toml_values(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_toml_values(each) for each in value]
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    return _without_numpy(value)


def _without_numpy(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


class MisfitError(Exception):
    """Whole sentences, each of which names its key."""


def _checked(value: Any, annotation: Any, path: str) -> Any:
    """The value as the annotation wants it. `path` is its dotted key."""
    value = _without_numpy(value)
    try:
        if typing.get_origin(annotation) is Annotated:
            return _annotated(value, annotation, path)
        return _of_type(value, annotation, path)
    except ValueError as error:
        reason = str(error).rstrip(".")
        raise MisfitError(f"{path}: {reason}; found {value!r:.80}." if path else f"{reason}.") from None


def _annotated(value: Any, annotation: Any, path: str) -> Any:
    bare, *marks = typing.get_args(annotation)
    for mark in marks:
        if isinstance(mark, Word) and value == mark.text:
            return mark.value
        if isinstance(mark, Before):
            value = mark.convert(value)
    value = _of_type(value, bare, path)
    for check in filter(callable, marks):
        value = check(value)
    return value


def _of_type(value: Any, annotation: Any, path: str) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    is_union = origin in (typing.Union, types.UnionType)
    members = arguments if is_union else (annotation,)
    fitting = [member for member in members if _may_be(value, member)]
    if not fitting:
        expected = [_in_words(member) for member in members if member is not types.NoneType]
        raise ValueError(f"expected {' or '.join(expected)}")
    if is_union:
        return _checked(value, fitting[0], path)
    if origin is list:
        return [_checked(item, arguments[0], _below(path, index)) for index, item in enumerate(value)]
    if origin is dict:
        return {
            _checked(key, arguments[0], path): _checked(item, arguments[1], _below(path, key))
            for key, item in value.items()
        }
    if annotation is float:
        if not abs(value) < 1e308:  # This also refuses a NaN, and an integer that is too large for a float.
            raise ValueError("expected a finite number")
        return float(value)
    return _table(value, annotation, path) if _is_table(annotation) and isinstance(value, dict) else value


def _table(values: dict[str, Any], kind: type[Table], path: str) -> Table:
    found, problems = {}, []
    for key, default in kind.defaults.items():
        if key in values:
            try:
                found[key] = _checked(values[key], kind.annotations()[key], _below(path, key))
            except MisfitError as error:
                problems.append(str(error))
        elif default is REQUIRED:
            problems.append(f"the key {_below(path, key)!r} is required.")
    for key in values:
        if key not in kind.defaults and not kind.ignores_unknown_keys:
            problems.append(f"unknown key {_below(path, key)!r}. {suggest(str(key), kind.defaults)}")
    if problems:
        raise MisfitError(" ".join(problems))
    table = kind.unchecked(found)
    table.check_together()
    return table


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _is_table(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, Table)


def _may_be(value: Any, annotation: Any) -> bool:
    """By its outermost type alone, which is what chooses the member of a union."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        converts = any(isinstance(mark, Before | Word) for mark in arguments[1:])
        return value is not None if converts else _may_be(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(_may_be(value, member) for member in arguments)
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)
    if annotation in (int, float):
        return isinstance(value, int | annotation) and not isinstance(value, bool)
    if _is_table(annotation):
        return isinstance(value, dict | annotation)
    return annotation is Any or isinstance(value, origin or annotation)


def _in_words(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _in_words(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_in_words, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    kind = dict if _is_table(annotation) else origin or annotation
    return _KINDS.get(kind, f"a {kind.__name__}")
