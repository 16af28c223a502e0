"""Diagnosis as a user meets it: in the failure of a case, with its platform and its reproducer."""

import shutil
import tomllib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import regression
from regression import dumps
from regression.cli import main
from regression.core.trace import Trace
from regression.diagnose import causes, explainers
from regression.diagnose.causes import Cause
from regression.diagnose.evidence import Mismatch
from regression.diagnose.layers import layer_table
from regression.diagnose.pipeline import explain
from tests.support import faulty_device, projects
from tests.support.faulty_device import CONV, DENSE, DEPTHWISE, HEAD, POOL, Device

ONLY_HARDWARE = ["fixed", "hardware"]


def wide_network():
    """Two layers with enough values for rounding to show on a few samples."""
    random = np.random.default_rng(0)
    arrays = {"w1": random.normal(size=(4, 200)), "w2": random.normal(size=(200, 100)), "b1": np.ones(200)}
    nodes = [
        helper.make_node("Gemm", ["x", "w1", "b1"], ["hidden"], name="first"),
        helper.make_node("MatMul", ["hidden", "w2"], ["y"], name="second"),
    ]
    arrays = {name: each.astype(np.float32) for name, each in arrays.items()}
    return projects.assemble(nodes, {"x": [1, 4]}, {"y": [1, 100]}, arrays)


def plug(project, arguments):
    project.hooks(f"""
        from tests.support.faulty_device import Device
        def pytest_regression_infer(stage, model, inputs, dump_level):
            return Device({arguments}).pytest_regression_infer(stage, model, inputs, dump_level)
    """)


@pytest.mark.parametrize(
    ("fault", "shows", "settings"),
    [
        ("truncate", None, {"rounding": "truncate"}),
        ("toward_zero", (), {"rounding": "toward_zero"}),
        ("float32", None, {}),
        ("wrap", None, {"accumulator_bits": 16, "overflow": "wrap"}),
    ],
)
def test_the_printed_platform_turns_the_case_green(project, fault, shows, settings):
    plug(project, f"dict.fromkeys(['first', 'second'], {fault!r}), shows={shows!r}")
    loose = "[tolerance.fixed]\nmin_snr_db = -20\n"
    project.case(model=wide_network(), stages=ONLY_HARDWARE, text=loose)
    project.run().assert_outcomes(failed=1)
    toml = project.entry()["divergences"][0]["platform_toml"]
    assert tomllib.loads(toml)["chips"]["int8"].items() >= settings.items()
    assert "    [chips.int8]" in project.failures()
    project.case(model=wide_network(), stages=ONLY_HARDWARE, text=toml + loose)
    project.run().assert_outcomes(passed=1)


def test_a_rule_for_one_kind_of_operator_leaves_the_others_alone(diagnose, network):
    device = Device({CONV: "truncate", DENSE: "toward_zero", HEAD: "toward_zero"})
    table = tomllib.loads(diagnose(device).divergences[0]["platform_toml"])["chips"]["int8"]
    assert table["rounding"] == {"conv": "truncate", "depthwise_conv": "double", "dense": "toward_zero"}


def test_no_platform_is_offered_for_a_fault_in_one_of_two_like_nodes(diagnose):
    [found] = diagnose(Device({DENSE: "truncate"})).divergences
    assert (found["cause"], "platform_toml" in found) == (causes.ROUNDING["truncate"], False)


def swap(values):
    values[DENSE], values[HEAD] = values[HEAD], values[DENSE]


@pytest.mark.parametrize(
    "device",
    [
        Device({DEPTHWISE: "zero padding"}),
        Device({DEPTHWISE: "bias twice"}, floats=True),
        Device({CONV: "no bias"}, shows=()),
        Device({POOL: lambda codes: np.roll(codes, 1, axis=0)}),
        Device(edit=swap),
    ],
)
def test_a_reproducer_fails_the_same_way_elsewhere_with_no_device(diagnose, tmp_path, capsys, device):
    found = diagnose(device, folder=tmp_path / "failures").divergences[0]
    moved = tmp_path / "another machine é" / "copy"
    shutil.move(found["reproducer"], moved)
    (moved.parent / "pyproject.toml").write_text("[tool.regression.tolerance.hardware]\nmax_steps = 255\n")
    assert "    regression check .\n" in (moved / "README.md").read_text("utf-8")
    assert main(["check", str(moved)]) == 1
    printed = capsys.readouterr().out
    assert f"First diverging node: {found['node']!r}" in printed
    assert f"{found['mismatches']} of {found['elements']} values differ" in printed
    assert f"Cause: {found['cause']}." in printed
    assert main(["diff", str(moved / "expected.npz"), str(moved / "actual.npz")]) == 1
    shutil.copy(moved / "expected.npz", moved / "actual.npz")
    assert main(["check", str(moved)]) == 0


KERNEL = """
#include "regression_kernel.h"
int32_t blank(const void *x, const void *weights, const void *bias, const void *multiplier, const void *shift,
              const regression_node *node, int8_t *y, void *scratch) {
  for (int i = 0; i < node->output.size; i++) y[i] = 7;
  return 0;
}
"""


def test_a_user_kernel_travels_with_its_reproducer(project, tmp_path, capsys):
    project.write("cases/net/src/blank.c", KERNEL)
    project.case(
        stages=["fixed", "csim"], text='[kernels.second]\nsymbol = "blank"\nsources = ["src/blank.c"]'
    )
    project.run().assert_outcomes(failed=1)
    [found] = project.entry()["divergences"]
    assert (found["stage"], found["node"], found["tensor"], found["cause"]) == (
        "csim",
        "second",
        "wide",
        "unknown",
    )
    moved = shutil.move(project.path / "reports" / found["reproducer"], tmp_path / "copy")
    shutil.rmtree(project.path / "cases")
    capsys.readouterr()
    assert main(["check", str(moved / "live.toml")]) == 1
    assert "every wrong value is 7" in capsys.readouterr().out


def test_a_hook_that_wraps_a_stage_is_diagnosed(project):
    project.tamper("csim", "result.fixed['y'] = np.roll(result.fixed['y'], 1, axis=0)")
    project.case(stages=["fixed", "csim"])
    project.run().assert_outcomes(failed=1)
    assert "First diverging node: 'third' (MatMul), tensor 'y'" in project.failures()
    assert f"Cause: {Cause.STALE}." in project.failures()
    assert "3 of 3 layers compared." in project.failures()


def test_layer_names_that_match_nothing_are_counted_as_such(project):
    project.case()
    model, inputs = (
        regression.load(project.path / "cases/net/model.onnx", calibration=projects.samples()),
        projects.samples(),
    )
    expected = model.run("fixed", inputs, 2)
    actual = regression.Result(fixed={f"layer_{n}": each for n, each in enumerate(expected.fixed.values())})

    class Foreign:
        def pytest_regression_infer(self, stage):
            return actual if stage == "hardware" else None

    model = regression.load(model.path, calibration=inputs, plugins=[Foreign()])
    traces = Trace(inputs, expected), Trace(inputs, actual)
    found = explain(model, Mismatch("fixed", "hardware", *traces, 0, inputs))
    assert found.lines == ["The difference could not be traced to a node.", "0 of 3 layers compared."]


class Toolchain:
    """A foreign build with scales of its own, whose board halves one layer."""

    def __init__(self, weights):
        self.weights = weights

    def pytest_regression_build(self):
        return regression.Build(quantization=dict.fromkeys(("x", "hidden", "wide", "y"), 1 / 16))

    def pytest_regression_infer(self, stage, model, inputs, dump_level):
        if stage == "float":
            return None
        codes = model.quantize_inputs(inputs)
        for source, name, weights in zip(
            ("x", "hidden", "wide"), ("hidden", "wide", "y"), self.weights, strict=True
        ):
            gain = 0.5 if (stage, name) == ("hardware", "wide") else 1
            codes[name] = np.rint(codes[source] @ weights * gain).clip(-128, 127).astype(np.int8)
        return regression.Result(fixed=codes if dump_level == 2 else {"y": codes["y"]})


def test_a_foreign_build_is_compared_by_name_and_patterns_still_work(project, tmp_path):
    weights = [numpy_helper.to_array(each) for each in projects.network().graph.initializer]
    model = regression.load(project.case() / "model.onnx", plugins=[Toolchain(weights)])
    found = faulty_device.explain(model, projects.samples(), folder=tmp_path)
    assert [(each["node"], each["cause"]) for each in found.divergences] == [("second", Cause.POWER_OF_TWO)]
    assert "3 of 3 layers compared" in "".join(found.lines)
    files = [f"{found.divergences[0]['reproducer']}/{side}.npz" for side in ("expected", "actual")]
    assert main(["diff", *files]) == 1
    layers = layer_table(model, *(model.run(each, projects.samples(), 2) for each in ("float", "fixed")))
    assert [each["tensor"] for each in layers if each["snr_db"] > 15] == ["hidden", "wide", "y"]


def test_an_error_in_diagnosis_leaves_the_failure_its_node_and_other_causes(project, monkeypatch):
    monkeypatch.setattr(explainers, "EXPLAINERS", [None, *explainers.EXPLAINERS])
    plug(project, "{'second': 'truncate'}")
    project.case(stages=ONLY_HARDWARE)
    project.run().assert_outcomes(failed=1)
    for text in (
        "hardware against fixed",
        "First diverging node: 'second'",
        "stopped: TypeError",
        "Cause: truncation",
    ):
        assert text in project.failures()


@pytest.mark.parametrize("form", ["npz", "npy", "bin", "text"])
def test_a_saved_dump_stands_as_the_hardware_result(project, form):
    name = "board.npz" if form == "npz" else "board"
    folder = project.case(stages=ONLY_HARDWARE, text=f'[backends.hardware]\nuse = "dump"\npath = "{name}"')
    assert (
        main(["dump", "save", str(folder), "--out", str(folder / name), "--format", form, "--samples", "3"])
        == 0
    )
    (folder / "board" / "index.json").unlink(missing_ok=True)
    project.run().assert_outcomes(passed=1)
    stage = project.entry()["stages"]["hardware"]
    assert (stage["backend"], stage["samples"], stage["layers_compared"], stage["emulated"]) == (
        "dump",
        3,
        3,
        None,
    )


def test_a_dump_under_other_names_is_diagnosed_and_one_of_other_inputs_is_refused(project):
    names = """
        [backends.hardware]
        use = "dump"
        path = "board.npz"
        names = { hidden = "L0", wide = "L1", y = "L2" }
    """
    folder = project.case(stages=ONLY_HARDWARE, text=names)
    model = regression.load(
        folder / "model.onnx", calibration=projects.samples(), plugins=[Device({"second": "truncate"})]
    )
    codes = model.run("hardware", projects.samples(), 2).fixed
    tensors = {"L0": codes["hidden"], "L1": codes["wide"], "L2": codes["y"]}
    np.savez(folder / "board.npz", **tensors)
    project.run().assert_outcomes(failed=1)
    assert [(each["node"], each["cause"]) for each in project.entry()["divergences"]] == [
        ("second", causes.ROUNDING["truncate"])
    ]
    dumps.save(regression.Result(fixed=tensors | {"x": codes["x"][::-1]}), folder / "board.npz")
    project.run().assert_outcomes(failed=1)
    assert "was taken on other inputs" in project.failures()


def test_bare_bytes_with_channels_last_serve_a_foreign_build(tmp_path):
    class Scales:
        def pytest_regression_build(self):
            return regression.Build(quantization={"mid/0": 1.0, "y": 1.0})

    nodes = [helper.make_node("Relu", ["x"], ["mid/0"]), helper.make_node("Softmax", ["mid/0"], ["y"])]
    onnx.save(projects.assemble(nodes, {"x": [1, 2, 3, 4]}, {"y": [1, 2, 3, 4]}), tmp_path / "model.onnx")
    codes = np.arange(48, dtype=np.int8).reshape(2, 1, 2, 3, 4)
    for name in ("mid_0", "y"):
        np.moveaxis(codes, 2, -1).tofile(tmp_path / f"{name}.bin")
    backends = {"hardware": {"use": "dump", "path": str(tmp_path), "channels_last": True}}
    model = regression.load(tmp_path / "model.onnx", backends=backends, plugins=[Scales()])
    result = model.run("hardware", {"x": np.zeros((3, 1, 2, 3, 4), np.float32)}, 2)
    assert (result.samples, list(result.fixed)) == (2, ["mid/0", "y"])
    np.testing.assert_array_equal(result.fixed["mid/0"], codes, strict=True)


def test_a_stage_is_compared_with_its_golden(project, capsys):
    folder = project.case(golden=True, stages=["float", "fixed"])
    project.run("--regression-update").assert_outcomes(passed=1)
    for stage, status in (("fixed", 0), ("float", 1)):
        assert main(["dump", "save", str(folder), "--stage", stage, "--out", str(folder / stage)]) == 0
        assert main(["diff", str(folder / "golden"), str(folder / stage)]) == status
    assert main(["diff", str(folder / "golden"), str(folder / "float"), "--min-snr-db", "20"]) == 0
    assert main(["diff", str(folder / "golden" / "int8.npz"), str(folder / "float"), "--stage", "float"]) == 0


@pytest.mark.parametrize("overflow", ["wrap", "saturate"])
def test_causes_are_named_on_a_chip_whose_accumulator_may_overflow(project, overflow):
    plug(project, "{'first': 'no bias'}")
    project.case(model=wide_network(), stages=ONLY_HARDWARE, text=f'chips.int8.overflow = "{overflow}"')
    project.run().assert_outcomes(failed=1)
    assert project.entry()["divergences"][0]["cause"] == Cause.MISSING_BIAS
