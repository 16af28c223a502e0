"""Archives of the quantised pipeline, and what only its plans use: aliases, tracing and per-stage kernels."""

import numpy as np
import onnx
import pytest
from tvm import te

import regression
from regression import cli, mlf
from regression.formats import mlf as archive
from regression.formats.mlf.limits import Limits
from regression.model.kernels import UserCode
from regression.targets.native import simulator
from regression.toolchains.builtin.codegen.emit import write_archive
from regression.toolchains.builtin.codegen.plan import Call, ModulePlan, Value
from regression.verdict import archive_check as checks
from tests.support.mlf import altered, built_with_gcc, write_folder
from tests.support.projects import network, samples


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    onnx.save(network(), path)
    return regression.load(path, calibration=samples())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda module, main: main["inputs"]["x"].update(dtype="uint8"), "in the model"),
        (lambda module, main: main["outputs"]["y"].update(size=2), "in the header"),
        (lambda module, main: main.update(io_size_bytes=8), "io_size_bytes is 8"),
        (lambda module, main: main.update(constants_size_bytes=1), "one layer alone"),
        (lambda module, main: main.update(constants_size_bytes=10**6), "the C holds"),
        (lambda module, main: main.update(workspace_size_bytes=10**6), "the C reserves"),
        (lambda module, main: module.update(target=["llvm"]), "target is 'llvm'"),
    ],
)
def test_metadata_is_held_to_the_model(model, tmp_path, change, message):
    def edit(metadata):
        module = metadata["modules"]["default"]
        change(module, module["memory"]["functions"]["main"][0])

    assert checks.against_model(mlf.read(model.build.archive()), Limits(), model) == []

    changed = mlf.read(altered(model.build.archive(), tmp_path, "metadata.json", edit))

    assert any(message in each for each in checks.against_model(changed, Limits(), model))


@pytest.mark.parametrize(
    ("lost", "message"), [("_lib1.c", "does not define the operator"), (".h", "no header"), (".c", "no code")]
)
def test_an_archive_that_lost_files_fails_without_being_run(model, tmp_path, capsys, lost, message):
    files = mlf.read(model.build.archive()).files
    write_folder(tmp_path, {name: content for name, content in files.items() if not name.endswith(lost)})

    assert cli.main(["mlf", "check", str(tmp_path), "--no-run"]) == 1
    assert message in capsys.readouterr().out


def test_a_quantised_model_exports_for_the_graph_executor(model, tmp_path):
    path = mlf.export(model, tmp_path / "graph.tar", executor="graph", version=5)

    result = regression.load(model.path, archive=path).run("csim", samples())

    np.testing.assert_array_equal(result.fixed["y"], model.run("fixed", samples()).fixed["y"], strict=True)


def chain(user=None):
    """y = x + 3 w, through a transposed view and with every step traced."""
    a, b = (te.placeholder((6,), "int8", name) for name in "ab")
    add = te.create_prim_func([a, b, te.compute((6,), lambda i: a[i] + b[i], "c")])
    int8 = np.dtype("int8")
    values = [
        Value("x", (2, 3), int8),
        Value("w", (6,), int8, data=np.arange(6, dtype=int8)),
        Value("view", (3, 2), int8, alias="first", order=(1, 0), traced=True),
        *(Value(name, (2, 3), int8, traced=True) for name in ("first", "second", "y")),
    ]
    calls = (
        Call("add", ("x", "w"), ("first",)),
        Call("add", ("view", "w"), ("second",), "middle", user, ("view", "w") if user else ()),
        Call("add", ("second", "w"), ("y",)),
    )
    return ModulePlan("default", {value.name: value for value in values}, ("x",), ("y",), calls, {"add": add})


def test_tracing_shows_every_value_from_the_same_build(tmp_path):
    write_archive([chain()], tmp_path / "m.tar")
    x, w = np.ones((2, 2, 3), np.int8), np.arange(6).reshape(2, 3)

    with simulator(archive.prepare(tmp_path / "m.tar", "csim")) as run:
        traced, plain = run(0, {"x": x}, True), run(0, {"x": x}, False)

    expected = {"view": (x + w).transpose(0, 2, 1), "first": x + w, "second": x + 2 * w, "y": x + 3 * w}
    np.testing.assert_equal(traced, expected)
    np.testing.assert_equal(plain, {"y": x + 3 * w})


@pytest.mark.needs("gcc")
@pytest.mark.parametrize(("flags", "last"), [([], 15), (["-DREGRESSION_STAGE_HARDWARE"], 105)])
def test_firmware_chooses_a_per_stage_kernel_by_macro(tmp_path, flags, last):
    code = (
        b"int fast(void *a, void *w, char *y, void *s) { for (int i = 0; i < 6; i++) y[i] = 100; return 0; }"
    )
    write_archive([chain(UserCode("fast", {"k/fast.c": code}, stages=("hardware",)))], tmp_path / "m.tar")
    main = """#include <stdio.h>
    #include "tvmgen_default.h"
    int main(void) {
      int8_t x[TVMGEN_DEFAULT_X_SIZE] = {0}, y[TVMGEN_DEFAULT_Y_SIZE];
      struct tvmgen_default_inputs inputs = {x};
      struct tvmgen_default_outputs outputs = {y};
      int status = tvmgen_default_run(&inputs, &outputs);
      printf("%d", y[5]);
      return status;
    }"""

    assert built_with_gcc(tmp_path, mlf.read(tmp_path / "m.tar"), main, flags) == str(last)
