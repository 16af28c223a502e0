"""Wrong results on which every stage that looked would agree."""

import re

import numpy as np
import pytest
from onnx import helper

from regression.verdict import goldens, spread
from tests.support import projects
from tests.toolchains.firmware import runtimes

FIRMWARE = '[backends.hardware]\nuse = "firmware"\nsources = ["glue.c"]\n'
# With the cost of handing it over, 20 samples of this fit an emulator's share.
BUSY = "for (volatile int n = 0; n < 2400; n++) {}"


@pytest.fixture
def small_share(monkeypatch):
    monkeypatch.setattr(spread, "_INSTRUCTIONS", 6_400_000)


def firmware_case(project, invoke="", text="", count=200, golden=False):
    """The largest value of a sample is its first, except in samples 130 to 132."""
    folder = project.case(text=text + FIRMWARE, stages=["float", "hardware"], golden=golden)
    runtimes.doubler(folder, invoke=f"{BUSY} {invoke}")
    values = np.full((count, 1, 4), 0.5, np.float32)
    values[:, 0, 0] = 1 + np.arange(count)
    values[130:133, 0, 3] = 1000
    np.savez(folder / "inputs.npz", x=values)
    return folder


def test_an_emulator_reaches_a_rare_class_and_names_its_real_sample(project, small_share):
    firmware_case(project, "if (x[3] > 900) y[3] = 0")
    project.run().assert_outcomes(failed=1)
    entry = project.entry()
    assert 10 < entry["stages"]["hardware"]["samples"] < 25
    assert set(re.findall(r"sample (\d+)", project.failures())) == {"130"}
    assert entry["divergences"][0]["sample"] == 130
    assert {0, 1, 130, 199} < set(entry["stages"]["hardware"]["sample_numbers"])


def test_a_stated_number_of_samples_is_spread_and_its_golden_holds_them_all(project):
    text = "samples.hardware = 6\ntolerance.hardware.min_snr_db = 0\ntolerance.golden.exact = true\n"
    firmware_case(project, text=text, golden=True)
    project.run("--regression-update").assert_outcomes(passed=1)
    numbers = project.entry()["stages"]["hardware"]["sample_numbers"]
    assert (len(numbers), numbers[:2]) == (6, [0, 1])
    project.run("--regression-strict").assert_outcomes(passed=1)
    firmware_case(project, "if (x[3] > 900) y[3] += 1", text, golden=True)
    project.run().assert_outcomes(failed=1)
    assert re.search(r"against its golden.*sample 13[012] ", project.failures())


def test_a_golden_of_the_first_samples_keeps_them(project):
    firmware_case(project, golden=True, count=8)
    project.run("--regression-update").assert_outcomes(passed=1)
    path = project.path / "cases/net/golden/int8.npz"
    golden = goldens.read(path)
    first = {name: output.take(slice(4)) for name, output in golden.stages["hardware"].outputs.items()}
    golden.stages["hardware"] = goldens.StageRecord(first)
    goldens.write(golden, path)
    project.run("--regression-strict", "--regression-samples=hardware=4").assert_outcomes(passed=1)
    assert "sample_numbers" not in project.entry()["stages"]["hardware"]


def test_labels_tell_the_classes(project, small_share):
    folder = firmware_case(project, "if (x[0] == 78) y[1] = 0", 'labels = "labels.npy"\n')
    np.save(folder / "labels.npy", (np.arange(200) == 77).astype(int))
    project.run().assert_outcomes(failed=1)
    assert "sample 77 at [0, 1]" in project.failures()


def test_the_dearest_firmware_still_gets_a_third_call(project, monkeypatch):
    monkeypatch.setattr(spread, "_INSTRUCTIONS", 1)
    firmware_case(project, "static int calls; if (++calls > 2) y[1] = 0")
    project.run().assert_outcomes(failed=1)
    assert project.entry()["stages"]["hardware"]["samples"] == 3


def test_a_sequence_keeps_its_order(project, small_share):
    in_order = "static float last; if (x[0] != ++last) y[1] = 0"
    firmware_case(project, in_order, "state = {}\n")
    project.run().assert_outcomes(passed=1)
    assert 10 < project.entry()["stages"]["hardware"]["samples"] < 25


def test_a_golden_of_two_samples_holds_whatever_more_the_board_runs(project, monkeypatch):
    firmware_case(project, text="samples.hardware = 2\n", golden=True)
    project.run("--regression-update").assert_outcomes(passed=1)
    firmware_case(project, golden=True)
    project.run("--regression-strict").assert_outcomes(passed=1)
    assert project.entry()["stages"]["hardware"]["samples"] == 200
    monkeypatch.setattr(spread, "_INSTRUCTIONS", 6_400_000)
    project.run("--regression-update").assert_outcomes(passed=1)
    project.run("--regression-strict").assert_outcomes(passed=1)
    assert ("golden", "hardware") in {
        (one["reference"], one["actual"]) for one in project.entry()["comparisons"]
    }


def quantised_case(project, text=""):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["real"]),
        helper.make_node("Relu", ["real"], ["y"]),
    ]
    arrays = {"scale": np.float32(1 / 128), "zero": np.int8(0)}
    model = projects.assemble(nodes, {"x": [1, 4]}, {"y": [1, 4]}, arrays)
    return project.case(text=text, model=model, stages=["float", "fixed"])


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        (1, None),
        (1.02, None),
        (
            255,
            "values are clipped. The samples run from -254.5 to 254.9, and its codes from -1 to 0.9922",
        ),
        (1 / 255, "all lie within 2 steps"),
    ],
)
def test_samples_must_fit_the_scale_of_a_quantised_file(project, gain, words):
    folder = quantised_case(project)
    np.savez(
        folder / "inputs.npz",
        x=np.linspace(-0.998, 0.9996, 64, dtype="f").reshape(16, 1, 4) * np.float32(gain),
    )
    assert project.run().ret == (1 if words else 0)
    assert not words or ("The input 'x'" in project.failures() and words in project.failures())


@pytest.mark.parametrize(
    ("node", "share"),
    [
        (helper.make_node("Attention", ["q", "q", "q"], ["y"]), 8 * 4 * 4 / (8 * 4 * 4 + 2 * 8 * 8 * 4)),
        (helper.make_node("BiasGelu", ["q", "bias"], ["y"], domain="com.microsoft"), None),
    ],
    ids=["counted", "unknown"],
)
def test_work_on_the_host_never_reads_as_none(project, node, share):
    shape = [1, 1, 8, 4]
    arrays = {"w": np.eye(4, dtype="f"), "bias": np.ones(4, "f")}
    model = projects.assemble(
        [helper.make_node("MatMul", ["x", "w"], ["q"]), node], {"x": shape}, {"y": shape}, arrays
    )
    model.opset_import[0].version, model.ir_version = 23, 10
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    folder = project.case(model=model, stages=["float", "fixed"])
    np.savez(folder / "inputs.npz", x=projects.samples(16)["x"].reshape(2, *shape))
    project.run().assert_outcomes(passed=1)
    assert project.entry()["device_mac_share"] == pytest.approx(share)


def test_a_boolean_tensor_has_its_row_among_the_layers(project):
    nodes = [
        helper.make_node("Less", ["x", "limit"], ["weak"], "threshold"),
        helper.make_node("Where", ["weak", "limit", "x"], ["y"], "keep"),
    ]
    model = projects.assemble(nodes, {"x": [1, 4]}, {"y": [1, 4]}, {"limit": np.float32(0.1)})
    project.case(model=model, stages=["float", "fixed"])
    project.run().assert_outcomes(passed=1)
    assert "weak" in [layer["tensor"] for layer in project.entry()["layers"]]


def test_a_hook_that_raises_is_not_put_down_to_the_default_board(project):
    project.case(stages=["fixed", "hardware"])
    project.hooks("""
        def pytest_regression_infer(stage):
            if stage == "hardware":
                raise regression.DeviceError("the lab is closed")
    """)
    project.run().assert_outcomes(failed=1)
    assert project.entry()["device"] is None


def test_sparse_samples_whose_every_peak_is_clipped_fail(project):
    peaks = np.where(np.arange(64) % 16 == 0, 200, 0)
    np.savez(quantised_case(project) / "inputs.npz", x=peaks.astype("f").reshape(16, 1, 4))
    assert project.run().ret == 1
    assert "6.2% of its values are clipped" in project.failures()


def test_a_quantised_file_applies_no_calibration_method(project):
    quantised_case(project, 'calibration_method = "mse"')
    assert project.run().ret == 1
    assert "`calibration_method` was not applied" in project.failures()
