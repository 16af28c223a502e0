"""What became of one model."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from regression.campaigns.sweep.models.recipe import Recipe
from regression.core.result import Tensors

Kind = Literal["exact", "close", "unchecked", "missing", "mismatch", "refused", "crash"]
_FAULTS = ("mismatch", "refused", "crash")
HUNG = "it ran past the time limit"
WRONG_KIND = "the platform takes another kind of model"

_TELLING = re.compile(
    r"error|fail|unsupported|not support|assert|abort|signal|didn't|cannot|invalid|must|!=", re.I
)
# How toolchains and runtimes say that they have no kernel for an operator, or none for its types.
_LACKING = re.compile(
    r"didn't find op|unsupported|not (?:\w+ )?(?:support|implemented|linked|registered)|n't support"
    r"|only supports?|unknown op|no kernel|failed to legalize|type != |!= kTfLite(?:Float|Int|UInt)"
    r"|unregistered dialect",
    re.I,
)
# A tool goes on after one of these, so it is not why the tool stopped.
_WARNING = re.compile(r"\W*warn|W\b|.*Warning: ", re.I)
_PLACES = re.compile(r"loc\(.*?\): |\S+:\d+:\d+: |(?<![\w.])/(?:[^\s/'\"]+/)+|0x[0-9a-f]+|\x1b\[[\d;]*m")
_FRAMES = re.compile(r'^( *)File ".*\n(?:\1 +.*\n)*|^ *(?:command|folder|log): .*', re.MULTILINE)
_MOST_CHARACTERS = 200


@dataclass(frozen=True)
class Outcome:
    """`close`: within what the case allows, or within quantisation noise where float is the only reference.

    `missing`: the toolchain said that it lacks the operator, or this form of it. `is_quoted` if the `cause`
    is from a tool's log, and `look` says what the errors are like, where there are enough to tell.

    `rules` has the rounding rules under which the reference gives the stage's outputs, and `rounding_keys`
    the model's operators that a rule can change. `tensors` are the reference's, for cutting the model.
    """

    kind: Kind
    stage: str = ""
    reference: str = ""
    message: str = ""
    max_steps: int = 0
    cause: str = ""
    is_quoted: bool = False
    look: str = ""
    rules: frozenset[str] = frozenset()
    rounding_keys: frozenset[str] = frozenset()
    compared: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)

    @property
    def is_fault(self) -> bool:
        return self.kind in _FAULTS

    @property
    def passed(self) -> bool:
        return self.kind in ("exact", "close")

    @property
    def has_a_culprit(self) -> bool:
        """Whether one operator of the model may be to blame."""
        return self.is_fault or self.kind == "missing"

    def looks_unlike(self, other: Outcome) -> bool:
        return bool(self.look and other.look) and self.look != other.look

    @property
    def column(self) -> str:
        """Where it counts in the conformance table."""
        if self.kind != "mismatch":
            return self.kind
        return "one step" if self.max_steps <= 1 and self.reference != "float" else "larger"

    @property
    def signature(self) -> tuple[str, str, str]:
        """Equal for two failures that look like one fault. A tool's message counts without its numbers."""
        words = "" if self.kind == "mismatch" else without_numbers(self.cause)
        return self.column, self.stage, words


class SweepTrial(NamedTuple):
    """Two are equal only if they hold the very same recipe."""

    recipe: Recipe
    outcome: Outcome

    def fails_like(self, other: SweepTrial) -> bool:
        return self.outcome.signature == other.outcome.signature


Run = Callable[[Recipe], SweepTrial]


def without_numbers(cause: str) -> str:
    return re.sub(r"(?<=\w)<.*|\[[^A-Za-z]*\]|-?\d+", "", cause)


def of_error(kind: Kind, stage: str, message: str) -> Outcome:
    """The cause is what a tool's log says, without the paths and addresses that differ between runs."""
    text = _PLACES.sub("", _FRAMES.sub("", message))
    first, *log = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    log = [line for line in log if not _WARNING.match(line)]
    if lacking := next((line for line in (*log, first) if _LACKING.search(line)), None):
        return Outcome("missing", stage, message=message, cause=lacking[:_MOST_CHARACTERS])
    # A compiler's first complaint may only be that it gave up.
    quoted = list(dict.fromkeys(line for line in log if _TELLING.search(line)))[:2]
    cause = "; ".join(quoted) or first
    return Outcome(kind, stage, message=message, cause=cause[:_MOST_CHARACTERS], is_quoted=bool(quoted))
