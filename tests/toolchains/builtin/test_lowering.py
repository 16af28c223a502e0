"""Any static PrimFunc as freestanding C, against NumPy."""

import numpy as np
import pytest
from tvm import te, tirx

from regression.core.errors import UnsupportedInModelLibraryFormatError
from regression.formats import mlf as archive
from regression.targets import native as toolchain
from regression.toolchains.builtin.codegen import emit, lowering
from regression.toolchains.builtin.codegen.plan import Call, ModulePlan, Value
from tests.support.generated import STRICT_GCC

FLOATS = np.array([0.5, 1.5, 2.5, -0.5, -3.5, 1e-3, 3e9, -3e9], np.float32)
WORDS = np.array([2**31 - 1, -(2**31), -1, 0, 1, -7, 46341, 12345], np.int32)
BYTES = np.array([127, -128, 100, -100, 1, 0, -1, 64], np.int8)
THIRD, SEVENTH = np.float32(1 / 3), 1 / 7

# The input, the TIR for one element, and what NumPy makes of it.
CASES = {
    "all bits of a float": (FLOATS, lambda x: x * float(THIRD), lambda x: x * THIRD),
    "all bits of a double": (
        FLOATS.astype(np.float64),
        lambda x: x * tirx.const(SEVENTH, "float64"),
        lambda x: x * SEVENTH,
    ),
    "infinity": (FLOATS, lambda x: tirx.max(x, tirx.const(-np.inf, "float32")), lambda x: x),
    "abs": (FLOATS, lambda x: tirx.abs(x), np.abs),
    "ties to even": (FLOATS, lambda x: tirx.nearbyint(x), np.rint),
    "bits": (FLOATS, lambda x: tirx.reinterpret("int32", x), lambda x: x.view(np.int32)),
    "floats saturate": (
        FLOATS,
        lambda x: x.astype("int32"),
        lambda x: x.clip(-(2**31), 2**31 - 128).astype(np.int32),
    ),
    "words wrap": (WORDS, lambda x: x * x + x - 5, lambda x: x * x + x - 5),
    "negative left shift": (WORDS, lambda x: x << 3, lambda x: x << 3),
    "bytes wrap before a shift": (BYTES, lambda x: (x + x) >> tirx.const(1, "int8"), lambda x: (x + x) >> 1),
    "division by zero": (
        WORDS,
        lambda x: tirx.truncdiv(tirx.const(-(2**31), "int32"), x),
        lambda x: np.array([-1, 1, -(2**31), 0, -(2**31), 306783378, -46340, -173955], np.int32),
    ),
    "lowest int64": (
        WORDS.astype(np.int64),
        lambda x: x ^ tirx.min_value("int64"),
        lambda x: x ^ np.iinfo(np.int64).min,
    ),
}


def elementwise(values, formula):
    x = te.placeholder(values.shape, values.dtype.name, "x")
    return te.create_prim_func([x, te.compute(values.shape, lambda i: formula(x[i]), "y")])


def run(functions, inputs, expected, folder, settings=None):
    """Each function on the input of its name, all in one program."""
    values = {}
    for name in functions:
        for prefix, array in (("in", inputs[name]), ("out", expected[name])):
            values[f"{prefix} {name}"] = Value(f"{prefix} {name}", array.shape, array.dtype)
    symbols = {f"f{index}": name for index, name in enumerate(functions)}
    calls = tuple(Call(symbol, (f"in {name}",), (f"out {name}",)) for symbol, name in symbols.items())
    sides = (tuple(f"{prefix} {name}" for name in functions) for prefix in ("in", "out"))
    plan = ModulePlan(
        "default", values, *sides, calls, {symbol: functions[name] for symbol, name in symbols.items()}
    )
    emit.write_archive([plan], folder / "a.tar")
    with toolchain.simulator(archive.prepare(folder / "a.tar", "csim"), settings) as runner:
        found = runner(0, {f"in {name}": inputs[name][None] for name in functions}, False)
    return {name: found[f"out {name}"][0] for name in functions}


@pytest.mark.parametrize(
    "settings", [None, pytest.param(STRICT_GCC, marks=pytest.mark.needs("gcc"))], ids=["zig", "gcc"]
)
def test_c_computes_what_the_tir_means(settings, tmp_path):
    inputs = {name: values for name, (values, _, _) in CASES.items()}
    functions = {name: elementwise(values, formula) for name, (values, formula, _) in CASES.items()}
    expected = {name: reference(values) for name, (values, _, reference) in CASES.items()}
    np.testing.assert_equal(run(functions, inputs, expected, tmp_path, settings), expected)


def normalised_rows(names=("x", "squares")):
    x, k = te.placeholder((4, 300), "int32", names[0]), te.reduce_axis((0, 300))
    squares = te.compute((4, 300), lambda i, j: x[i, j] * x[i, j], names[1])
    largest = te.compute((4,), lambda i: te.max(squares[i, k], axis=k))
    return te.create_prim_func([x, te.compute((4, 300), lambda i, j: largest[i] - squares[i, j])])


def test_temporaries_lie_in_scratch_under_any_name(tmp_path):
    function = normalised_rows(("int", "scratch /* é */"))
    source, workspaces = lowering.lower_c({"f": function})
    assert workspaces == {"f": 4 * 300 * 4}
    assert b"[1200]" not in source

    x = np.random.default_rng(0).integers(-999, 999, (4, 300), np.int32)
    expected = {"f": (x * x).max(axis=1, keepdims=True) - x * x}
    np.testing.assert_equal(run({"f": function}, {"f": x}, expected, tmp_path), expected)


def test_an_object_for_another_processor_has_the_same_workspace():
    target = {"kind": "llvm", "mtriple": "thumbv7em-none-eabihf", "vector-width": 128}
    content, workspaces = lowering.lower_llvm({"f": normalised_rows()}, target)
    arm = 40
    assert (content[:4], content[18], workspaces) == (b"\x7fELF", arm, {"f": 4800})


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"), [("n", "float32", "dynamic shape"), (4, "float16", "C99 has no type")]
)
def test_a_function_with_no_plain_form_is_refused(shape, dtype, reason):
    x = te.placeholder((tirx.Var(shape, "int64") if shape == "n" else shape,), dtype, "x")
    function = te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] + x[i])])
    with pytest.raises(UnsupportedInModelLibraryFormatError, match=f"Function twice .*{reason}"):
        lowering.lower_c({"twice": function})
