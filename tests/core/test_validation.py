"""Tables of settings take what pydantic's strict mode takes, and their messages name the key."""

import math
from typing import Any, Literal

import numpy as np
import pydantic
import pytest

from regression import Case, FirmwareSettings, RegressionError
from regression.compare import Rule
from regression.core.validation import Table

ANNOTATIONS = [
    *(bool, int, float, str, Any, int | float, str | None, Literal["all"] | int),
    *(list[int], float | list[float], dict[str, list[str]], list[str] | dict[str, int] | None),
]
VALUES = [
    *(None, True, 0, 1, 1.0, -2.5, math.inf, math.nan, 10**400, "", "1", "all"),
    *([], [1], [True], [1.5, 2], ["a"], [[1]], {}, {"a": 1}, {"a": ["b"]}, {"a": [1]}, {1: 1}),
]


@pytest.mark.parametrize("annotation", ANNOTATIONS, ids=str)
def test_a_value_is_taken_where_pydantic_takes_it(annotation):
    ours = type("Ours", (Table,), {"__annotations__": {"key": annotation}})
    theirs = pydantic.TypeAdapter(annotation, config={"strict": True, "allow_inf_nan": False})
    for value in VALUES:
        try:
            expected = theirs.validate_python(value)
        except pydantic.ValidationError:
            with pytest.raises(RegressionError, match=r"^Ours: key"):
                ours(key=value)
        else:
            assert repr(ours(key=value).key) == repr(expected)


def test_every_mistake_of_a_case_is_named_by_its_key():
    with pytest.raises(RegressionError) as caught:
        Case(
            "net",
            model="net.onnx",
            samples={"csim": "most"},
            tolerance={"fixed": {"outputs": {"y": {"max_step": 1}}}},
            images={"size": [96]},
            xfail=[{"stage": "csim"}],
        )
    for words in (
        "samples.csim: expected a whole number or 'all'; found 'most'.",
        "unknown key 'tolerance.fixed.outputs.y.max_step'. Did you mean 'max_steps'?",
        "images.size: expected a length of 2; found [96].",
        "the key 'xfail.0.reason' is required.",
    ):
        assert words in str(caught.value)


def test_a_board_adds_keys_of_its_own_and_shares_no_default():
    class KitSettings(FirmwareSettings):
        port: int = 1

    first, second = KitSettings(timeout="none", flash_size="1K"), KitSettings(port=2)
    first.flags.append("-O0")
    assert (first.timeout, first.flash_size, first.port) == (math.inf, 1024, 1)
    assert (second.flags, second.port) == ([], 2)


def test_a_board_changes_a_default_without_repeating_its_type():
    class SlowKitSettings(FirmwareSettings):
        timeout = 900

    assert (SlowKitSettings().timeout, SlowKitSettings(timeout=5).timeout) == (900, 5)


def test_a_rule_takes_numpy_scalars():
    assert Rule(atol=np.float32(0.5), max_steps=np.int64(2)) == Rule(atol=0.5, max_steps=2)


def test_a_rule_is_a_value():
    assert {Rule(atol=1), Rule(atol=1.0), Rule(atol=2)} == {Rule(atol=2), Rule(atol=1)}
    with pytest.raises(AttributeError):
        Rule().atol = 1
