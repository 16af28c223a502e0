"""Archives that others made, run beside their source model."""

import contextlib
import subprocess
import sys

import numpy as np
import onnx
import pytest

import regression
from regression import RegressionError, mlf
from regression.core import templating
from regression.formats.mlf import prepare
from regression.formats.mlf.limits import Limits
from regression.targets import workspaces
from regression.verdict import archive_check as checks
from tests.support import old_archives
from tests.support.mlf import write_folder
from tests.support.old_archives import STYLES, WEIGHTS, written
from tests.support.projects import assemble, network

INPUTS = {
    "x": np.array([[[5, 6, 7, 8]], [[-1, 0.5, 2, 9]]], np.float32),
    "in/offset:0": np.array([[[1, 0, -1, 3]], [[2, 2, 2, 2]]], np.float32),
}
EXPECTED = 2 * (INPUTS["x"] - INPUTS["in/offset:0"]) + WEIGHTS


def loaded(folder, archive, model=None):
    onnx.save(model or old_archives.source_model(), folder / "model.onnx")
    return regression.load(folder / "model.onnx", archive=archive)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("stage", ["csim", "hardware"])
def test_every_entry_style_runs(tmp_path, style, stage):
    model = loaded(tmp_path, written(style, tmp_path))

    np.testing.assert_array_equal(model.run(stage, INPUTS).floats["y"], EXPECTED)


@pytest.mark.parametrize(
    "style",
    [
        old_archives.static_workspace,
        old_archives.tensors_in_pools,
        old_archives.network_record,
        old_archives.graph_executor,
    ],
)
def test_the_workspace_is_measured_without_a_model(tmp_path, style):
    archive = mlf.read(written(style, tmp_path))

    assert workspaces.measured_workspaces(archive) == {"default": archive.workspace_bytes}


@pytest.mark.parametrize("style", STYLES)
def test_what_old_tvm_wrote_passes_the_metadata_test(tmp_path, style):
    contents = style()
    contents["metadata.json"] = contents["metadata.json"].replace('"size_bytes": 16', '"size_bytes": 4')
    folder = write_folder(tmp_path / "archive", contents)

    assert checks.against_model(mlf.read(folder), Limits(), loaded(tmp_path, folder)) == []


def test_weights_that_only_the_cpp_runtime_loads_are_not_taken_for_a_workspace(tmp_path):
    contents = old_archives.run_is_only_declared()
    name = "codegen/host/src/default_lib1.c"
    contents[name] = contents[name].replace("float* y", "float* y, uint8_t* global_const_workspace_0_var")

    with pytest.raises(RegressionError, match="`crt` runtime"):
        prepare(write_folder(tmp_path, contents), "csim")


def test_a_failure_that_the_entry_function_ignores_is_reported(tmp_path):
    contents = old_archives.run_is_only_declared()
    name = "codegen/host/src/default_lib1.c"
    contents[name] = contents[name].replace("if (t == NULL)", 'TVMAPISetLastError("no NPU"); if (!t)')

    with pytest.raises(RegressionError, match="no NPU"):
        loaded(tmp_path, write_folder(tmp_path / "archive", contents)).run("csim", INPUTS)


def test_state_is_fed_back_through_an_archive(tmp_path):
    onnx.save(old_archives.source_model(), tmp_path / "model.onnx")
    archive = written(old_archives.static_workspace, tmp_path)
    model = regression.load(tmp_path / "model.onnx", archive=archive, state={"in/offset:0": "y"})

    result = model.run("csim", {"x": INPUTS["x"]}).floats["y"]

    first = 2 * INPUTS["x"][0] + WEIGHTS
    np.testing.assert_array_equal(result, [first, 2 * (INPUTS["x"][1] - first) + WEIGHTS])


def test_arm_intrinsics_run_on_the_board_and_are_refused_on_the_host(tmp_path):
    model = loaded(tmp_path, written(old_archives.with_arm_intrinsics, tmp_path))

    np.testing.assert_array_equal(model.run("hardware", INPUTS).floats["y"], EXPECTED)
    with pytest.raises(RegressionError, match=r"^[^\n]*default_lib1.c uses Arm intrinsics[^\n]*$"):
        model.run("csim", INPUTS)


@pytest.mark.parametrize(
    ("head", "refused"),
    [
        ("#ifndef DOT_EXISTS\n#define DOT_EXISTS\n#include <arm_acle.h>\n#endif\n", True),
        ("int dot(int a) { return __builtin_arm_smlad(a, a, 0); }\n", True),
        ("#ifdef __arm__\n#include <arm_acle.h>\n#endif\n// #include <arm_math.h>\n", False),
    ],
)
def test_only_unconditional_intrinsics_are_refused(tmp_path, head, refused):
    contents = old_archives.header_with_allocator()
    name = "codegen/host/src/default_lib1.c"
    folder = write_folder(tmp_path, contents | {name: head + contents[name]})

    with pytest.raises(RegressionError, match="Arm intrinsics") if refused else contextlib.nullcontext():
        assert prepare(folder, "csim").entries[0].name == "default"


def test_a_missing_library_is_named_in_one_line(tmp_path):
    archive = write_folder(tmp_path / "archive", old_archives.with_arm_intrinsics("ethosu_driver.h"))

    with pytest.raises(RegressionError, match=r"^[^\n]*needs ethosu_driver.h[^\n]*the board[^\n]*$"):
        loaded(tmp_path, archive).run("hardware", INPUTS)


def test_an_object_file_runs_only_on_its_own_processor(tmp_path):
    onnx.save(old_archives.source_model(), tmp_path / "model.onnx")
    target = "llvm -mtriple=thumbv7em-none-eabihf -mcpu=cortex-m4"
    model = loaded(tmp_path, mlf.export(tmp_path / "model.onnx", tmp_path / "m4.tar", target=target))

    np.testing.assert_array_equal(model.run("hardware", INPUTS).floats["y"], EXPECTED)
    with pytest.raises(RegressionError, match=r"^[^\n]*default_lib0.o is an object file for ARM[^\n]*$"):
        model.run("csim", INPUTS)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": [1, 4]}, r"inputs are \['in_offset_0', 'x'\] and the model's \['x'\]"),
        ({"x": [2, 4], "in/offset:0": [1, 4]}, r"'x' is float32 \[1, 4\].*'x' is float32 \[2, 4\]"),
        ({"p": [1, 4], "q": [1, 4]}, "cannot be paired by name"),
    ],
)
def test_an_archive_of_another_model_is_refused(tmp_path, inputs, message):
    other = assemble([onnx.helper.make_node("Sum", list(inputs), ["y"])], inputs, {"y": None})
    model = loaded(tmp_path, written(old_archives.header_with_allocator, tmp_path), other)

    with pytest.raises(RegressionError, match=message):
        model.run("csim", {name: np.zeros((1, *shape), np.float32) for name, shape in inputs.items()})


def test_a_case_judges_an_existing_archive(project):
    folder = project.case(text='archive = "model.tar"\n[mlf]\nexecutor = "graph"')
    mlf.export(folder / "model.onnx", folder / "model.tar", executor="graph")
    project.run(only=None).assert_outcomes(passed=2)

    onnx.save(network(gain=-1), folder / "other.onnx")
    mlf.export(folder / "other.onnx", folder / "model.tar", executor="graph")
    project.run().assert_outcomes(failed=1)
    assert "csim" in project.failures()


def result_as_object(tmp_path, contents, source):
    folder = write_folder(tmp_path / "archive", {**contents, "codegen/host/lib/code.c": source})
    if sys.platform != "linux":
        pytest.skip("writes an ELF object")
    include = f"-I{templating.BUILT_IN / 'mlf/include'}"
    subprocess.run(["gcc", "-fPIC", "-c", "code.c", include], cwd=folder / "codegen/host/lib", check=True)
    return loaded(tmp_path, folder).run("csim", INPUTS).floats["y"]


@pytest.mark.needs("gcc")
def test_an_aot_object_with_no_header_is_called_packed(tmp_path):
    kept = {name: text for name, text in old_archives.run_is_only_declared().items() if "codegen" not in name}
    source = old_archives.packed_entry()["codegen/host/src/default_lib1.c"]

    np.testing.assert_array_equal(result_as_object(tmp_path, kept, source), EXPECTED)


@pytest.mark.needs("gcc")
def test_an_object_gets_the_runtime_and_alignment_that_llvm_code_expects(tmp_path):
    contents = old_archives.graph_executor()
    source = contents.pop("codegen/host/src/default_lib1.c").replace(
        "for (int i",
        "if (((uintptr_t)a | (uintptr_t)b | (uintptr_t)c) % 64) return -1;"
        "if (!__TVMBackendAllocWorkspace(1, 0, 8, 0, 8)) return -1; for (int i",
    )
    pointer = (
        "__attribute__((weak)) void* (*__TVMBackendAllocWorkspace)(int, int, unsigned long, int, int);\n"
    )

    np.testing.assert_array_equal(result_as_object(tmp_path, contents, pointer + source), EXPECTED)
