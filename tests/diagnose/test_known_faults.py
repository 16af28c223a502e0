"""Faults from public bug reports, on the inputs that show them. Each device returns the reported values."""

import numpy as np
import onnx
import pytest
from onnx import helper

import regression
from regression.diagnose import causes
from regression.diagnose.causes import Cause
from tests.diagnose import black_box
from tests.support import faulty_device, projects
from tests.support.tflite import FileBuilder


def qdq(folder, op, shapes, scales, zero=0, weights=None, dtype=np.int8, **attributes):
    """One operator between quantisers. `scales` are the input's and the output's; the weights' is 1."""
    arrays = {"sx": np.float32(scales[0]), "sy": np.float32(scales[1]), "zx": dtype(zero), "zy": dtype(0)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "sx", "zx"], ["xq"]),
        helper.make_node("DequantizeLinear", ["xq", "sx", "zx"], ["xr"]),
        helper.make_node(op, ["xr", "w"] if weights is not None else ["xr"], ["yr"], name="it", **attributes),
        helper.make_node("QuantizeLinear", ["yr", "sy", "zy"], ["yq"]),
        helper.make_node("DequantizeLinear", ["yq", "sy", "zy"], ["y"]),
    ]
    if weights is not None:
        arrays |= {"wq": np.array(weights, np.int8), "sw": np.float32(1), "zw": np.int8(0)}
        nodes.insert(0, helper.make_node("DequantizeLinear", ["wq", "sw", "zw"], ["w"]))
    onnx.save(projects.assemble(nodes, {"x": shapes[0]}, {"y": shapes[1]}, arrays), folder / "model.onnx")
    return folder / "model.onnx"


def diagnosed(path, sample, device, **options):
    class Board:
        def pytest_regression_infer(self, stage, inputs):
            if stage == "hardware":
                return regression.Result(floats={"y": device(inputs["x"].astype(np.float64))})
            return None

    model = regression.load(path, plugins=[Board()], **options)
    [found] = faulty_device.explain(model, {"x": np.array([sample], np.float32)}).divergences
    assert found["node"] == "it"
    return found


@pytest.mark.parametrize(
    ("reference", "rounded", "rule"),
    [
        ("double", np.rint, "single_even"),
        ("single_even", lambda real: np.floor(real + 0.5), "single_up"),
        ("single_even", lambda real: np.sign(real) * np.floor(abs(real) + 0.5), "single_away"),
    ],
)
def test_tie_rules_are_told_apart_where_ties_occur(tmp_path, reference, rounded, rule):
    path = qdq(tmp_path, "MatMul", ([8, 1], [8, 1]), (1, 4), weights=[[1]])
    sums = [[-10], [-6], [-2], [1], [2], [5], [6], [10]]
    chip = {"platform": "chip", "chips": {"chip": {"rounding": reference}}}
    found = diagnosed(path, sums, lambda x: rounded(np.rint(x) / 4) * 4, **chip)
    assert found["cause"] == causes.ROUNDING[rule]
    assert f'[chips.chip]\nrounding = "{rule}"' in found["platform_toml"]


def test_pairs_of_u8s8_products_saturate(tmp_path):
    def device(x):
        return np.rint(np.minimum(np.rint(x).sum(-1, keepdims=True) * 120, 32767) / 512) * 512

    path = qdq(tmp_path, "MatMul", ([1, 2], [1, 1]), (1, 512), weights=[[120], [120]], dtype=np.uint8)
    found = diagnosed(path, [[250, 250]], device)
    # With a single pair, a saturating accumulator is the same thing.
    assert set(found["causes"]) == {Cause.PAIR_SATURATION, Cause.ACCUMULATOR_SATURATION}


def test_padding_with_zero(tmp_path):
    def device(x):
        padded = np.pad(np.rint(x), [(0, 0)] * 3 + [(1, 1)] * 2, constant_values=10)
        return sum(padded[..., i : i + 3, j : j + 3] for i in range(3) for j in range(3))

    shapes = [1, 1, 3, 3], [1, 1, 3, 3]
    path = qdq(tmp_path, "Conv", shapes, (1, 1), -10, np.ones((1, 1, 3, 3)), pads=[1] * 4)
    assert diagnosed(path, np.zeros(shapes[0]), device)["cause"] == Cause.ZERO_PADDING


def test_cells_beyond_the_padded_input_are_counted(tmp_path):
    def device(x):
        return np.rint(np.stack([np.rint(x[..., :3]).sum(-1), np.rint(x[..., 3])], -1) / 3)

    options = {"kernel_shape": [3], "strides": [3], "ceil_mode": 1, "count_include_pad": 1}
    path = qdq(tmp_path, "AveragePool", ([1, 1, 4], [1, 1, 2]), (1, 1), **options)
    assert diagnosed(path, [[[6, 6, 6, 6]]], device)["cause"] == Cause.POOL_DIVISOR


def test_a_board_that_runs_litert_is_offered_that_platform(tmp_path):
    class Board:
        def pytest_regression_infer(self, stage, model, inputs):
            return black_box.infer(model, inputs) if stage == "hardware" else None

    b = FileBuilder()
    x = b.input(1, 256, name="x", parameters=(1 / 128, 0))
    b.operator("LOGISTIC", [x], b.output(1, 256, name="y", parameters=(1 / 256, -128)))
    model = regression.load(b.save(tmp_path / "model.tflite"), plugins=[Board()])
    [found] = faulty_device.explain(model, {"x": np.arange(-128, 128, dtype="i1")[None, None]}).divergences
    assert (found["cause"], found["platform_toml"]) == (
        Cause.LITERT_KERNEL,
        '[chips.int8]\nbase = "litert"\n',
    )
