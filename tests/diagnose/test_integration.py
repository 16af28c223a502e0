"""Wrongly fed inputs, misread attributes and mishandled state, with LiteRT or ONNX Runtime as the device."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import quantization

import regression
from regression.compare import Rule
from regression.core import process
from regression.diagnose.causes import Cause
from regression.diagnose.layers import layer_table
from regression.diagnose.losses import explain_loss
from regression.samples import SampleSet
from tests.diagnose import black_box
from tests.support import projects
from tests.support.faulty_device import explain
from tests.support.tflite import FileBuilder, run_litert

FIXTURES = Path(__file__).parents[2] / "fixtures"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
FEEDS = {
    "bgr": (lambda x: x[..., ::-1], Cause.INPUT_REVERSED),
    "nchw": (lambda x: np.moveaxis(x, -1, 2).reshape(x.shape), Cause.INPUT_LAYOUT),
    "unsigned": (lambda x: (np.rint(x * 255) + 128) % 256 / 255, Cause.INPUT_SIGN),
    "twice": (lambda x: x / 255, Cause.INPUT_SCALED),
    "not at all": (lambda x: x * 255, Cause.INPUT_SCALED),
    "to one either side": (lambda x: x * 2 - 1, Cause.INPUT_SCALED),
    "never": (np.zeros_like, Cause.INPUT_ABSENT),
    "imagenet": (lambda x: (x - MEAN) / DEVIATION, Cause.INPUT_SCALED),
    "a normalisation of their own": (lambda x: x * 0.5 + 0.1, Cause.INPUT_SCALED),
}


@pytest.fixture(autouse=True)
def _raise_errors(monkeypatch):
    monkeypatch.setattr(process, "debugging", lambda: True)


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    return black_box.save_tflite(tmp_path_factory.mktemp("image") / "model.tflite")


class Hook:
    def __init__(self, answer):
        self.answer = answer

    def pytest_regression_infer(self, stage, model, inputs, dump_level):
        return self.answer(model, inputs, dump_level) if stage == "hardware" else None


def first(path, inputs, answer, reference="fixed", rule=None, **settings):
    model = regression.load(path, plugins=[Hook(answer)], **settings)
    return explain(model, inputs, reference, rule=rule).divergences[0]


@pytest.mark.parametrize("kind", FEEDS)
def test_a_wrong_feed_is_named_from_the_outputs_alone(image_model, kind):
    feed, cause = FEEDS[kind]
    found = first(*image_model, lambda model, inputs, _: black_box.infer(model, inputs, feed=feed))
    assert (found["tensor"], found["node"], found["cause"]) == ("x", "x", cause)


def dumping(feed):
    def answer(model, inputs, dump_level):
        codes = model.quantize_inputs({"x": feed(inputs["x"])})
        tensors = run_litert(model.path, codes)
        return regression.Result(fixed=codes | tensors if dump_level else {"head": tensors["head"]})

    return answer


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        *FEEDS.values(),
        (lambda x: x * 0.7 + 0.11, Cause.INPUT_SCALED),
        (lambda x: x / 32768, Cause.INPUT_SCALED),
        (np.zeros_like, Cause.INPUT_ABSENT),
        (lambda x: x**2, Cause.UNKNOWN),
    ],
)
def test_an_input_that_is_shown_is_named_for_its_own_mistake(image_model, feed, cause):
    found = first(*image_model, dumping(feed))
    assert (found["tensor"], found["cause"]) == ("x", cause)


def test_a_node_that_a_dump_shows_to_be_wrong_is_saved_as_a_model_file_too(image_model, tmp_path):
    path, inputs = image_model
    (tmp_path / "device.tflite").write_bytes(black_box.compiled(path, "mix:weights"))

    def answer(model, inputs, _):
        return regression.Result(fixed=run_litert(tmp_path / "device.tflite", model.quantize_inputs(inputs)))

    [found] = explain(regression.load(path, plugins=[Hook(answer)]), inputs, folder=tmp_path).divergences
    folder = Path(found["reproducer"])
    codes = black_box.run((folder / "node.tflite").read_bytes(), np.load(folder / "samples.npz").values())
    np.testing.assert_array_equal(codes, np.load(folder / "expected.npz")["mix"])


@pytest.mark.parametrize(
    ("fault", "feed"),
    [
        ("stem:weights", lambda x: x),
        ("head:weights", lambda x: x),
        ("", lambda x: x[:, :, :, ::-1]),
        ("", lambda x: np.roll(x, 1, axis=-1)),
        ("", lambda x: x**2),
    ],
)
def test_another_fault_is_not_taken_for_a_wrong_feed(image_model, fault, feed):
    found = first(*image_model, lambda model, inputs, _: black_box.infer(model, inputs, fault, feed))
    assert (found["causes"], found["node"]) == ([], "x to head")


def test_a_wrong_feed_is_named_through_quantisation_noise(project):
    folder = project.write(
        "cases/net/case.toml",
        'model = "model.tflite"\ninputs = "inputs.npz"\ngolden = false\nstages = ["float", "hardware"]\n',
    ).parent
    np.savez(folder / "inputs.npz", **black_box.save_tflite(folder / "model.tflite")[1])
    project.hooks("""
        from tests.diagnose import black_box
        def pytest_regression_build():
            return regression.Build(toolchain="theirs")
        def pytest_regression_infer(stage, model, inputs):
            if stage == "hardware":
                result = black_box.infer(model, inputs, feed=lambda x: x[..., ::-1])
                result.fixed["head"] ^= 1
                return result
    """)
    project.write("pyproject.toml", "[tool.regression.tolerance.fixed]\nmin_snr_db = 25\n")
    project.run().assert_outcomes(failed=1)
    [found] = project.entry()["divergences"]
    assert (found["tensor"], found["cause"]) == ("x", Cause.INPUT_REVERSED)
    assert "lowers the error by" in found["pattern"]


def one_operator(path, kind, shape, options, **fields):
    b = FileBuilder(seed=1)
    x = b.input(1, 7, 7, 2, name="x")
    if kind.startswith("RESIZE"):
        operands, result = [x, b.integers(shape[1:3])], b.output(*shape, like=x)
    elif kind.endswith("POOL_2D"):
        operands, result = [x], b.output(*shape, like=x)
    else:
        operands, result = [x, *b.weights(x, (shape[3], 2, 2, 2))], b.output(*shape)
    b.operator(kind, operands, result, options, **fields)
    return b.save(path), b.samples(4)


STEPS = {"strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
POOL = {"strideH": 1, "strideW": 1, "filterHeight": 2, "filterWidth": 2}


@pytest.mark.parametrize(
    ("kind", "size", "options", "right", "wrong", "word"),
    [
        ("CONV_2D", 7, "Conv2D", STEPS | {"dilationHFactor": 2}, {"dilationHFactor": 1}, "dilation"),
        ("CONV_2D", 7, "Conv2D", STEPS, {"fusedActivationFunction": 2}, "fused activation"),
        ("MAX_POOL_2D", 7, "Pool2D", POOL, {"fusedActivationFunction": 1}, "fused activation"),
        ("RESIZE_BILINEAR", 12, "ResizeBilinear", {"alignCorners": True}, {"alignCorners": False}, "Resize"),
        ("RESIZE_NEAREST_NEIGHBOR", 12, "ResizeNearestNeighbor", {}, {"halfPixelCenters": True}, "Resize"),
    ],
)
def test_an_attribute_that_litert_is_given_otherwise_is_named(
    tmp_path, kind, size, options, right, wrong, word
):
    shape = (1, size, size, 2)
    path, inputs = one_operator(tmp_path / "model.tflite", kind, shape, options, **right)
    device, _ = one_operator(tmp_path / "device.tflite", kind, shape, options, **right | wrong)
    found = first(path, inputs, lambda model, inputs, _: black_box.infer(model, inputs, path=device))
    assert (found["cause"], found["pattern"].startswith(word)) == (Cause.ATTRIBUTE, True)


@pytest.mark.parametrize(
    ("kind", "options", "fields"), [("CONV_2D", "Conv2D", STEPS), ("AVERAGE_POOL_2D", "Pool2D", POOL)]
)
def test_padding_on_the_other_side_is_named(tmp_path, kind, options, fields):
    path, inputs = one_operator(tmp_path / "model.tflite", kind, (1, 7, 7, 2), options, **fields)
    device = black_box.parsed(path)
    for tensor in device.subgraphs[0].tensors:
        if list(tensor.shape) == [2, 2, 2, 2]:
            buffer = device.buffers[tensor.buffer]
            buffer.data = buffer.data.reshape(2, 2, 2, 2)[:, ::-1, ::-1].ravel()

    def answer(model, inputs, _):
        # An image that is turned round has its padding at the other end.
        turned = black_box.run(black_box.packed(device), [inputs["x"][:, :, ::-1, ::-1]])
        return regression.Result(fixed={model.outputs[0].name: turned[:, :, ::-1, ::-1]})

    found = first(path, inputs, answer)
    assert (found["cause"], found["pattern"].startswith("padding")) == (Cause.ATTRIBUTE, True)


def float_network(path, activation="Relu", mode="align_corners", bias=1, weights=1, **attributes):
    random = np.random.default_rng(0)
    arrays = {"w": random.normal(size=(4, 1, 3, 3))[:, :, ::weights], "b": bias * random.normal(size=4) * 3}
    arrays = {name: each.astype("f4") for name, each in (arrays | {"s": np.array([1, 1, 2, 2])}).items()}
    attributes = {"pads": [2] * 4, "dilations": [2, 2], "group": 2} | attributes
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["sum"], "conv", **attributes),
        helper.make_node(activation, ["sum"], ["active"]),
        helper.make_node(
            "Resize", ["active", "", "s"], ["y"], "up", mode="linear", coordinate_transformation_mode=mode
        ),
    ]
    onnx.save(projects.assemble(nodes, {"x": [1, 2, 6, 6]}, {"y": [1, 4, 12, 12]}, arrays), path)
    return path


@pytest.mark.parametrize(
    ("change", "node", "cause", "word"),
    [
        ({"pads": [1] * 4, "dilations": [1, 1]}, "conv", Cause.ATTRIBUTE, "dilation"),
        ({"mode": "asymmetric"}, "up", Cause.ATTRIBUTE, "Resize mode"),
        ({"activation": "Identity"}, "conv", Cause.MISSING_CLAMP, "of the fused activation"),
        ({"bias": 0}, "conv", Cause.MISSING_BIAS, "this lowers"),
        ({"weights": -1}, "conv", Cause.UNKNOWN, "errors of"),
        ({"bias": 2}, "conv", Cause.UNKNOWN, "errors of"),
    ],
)
def test_a_build_with_no_integer_graph_is_replayed_in_float(tmp_path, change, node, cause, word):
    device = regression.load(float_network(tmp_path / "device.onnx", **change))

    class Foreign(Hook):
        def pytest_regression_build(self):
            return regression.Build()

    def answer(_, inputs, level):
        tensors = device.run("float", inputs, 2).floats
        return regression.Result(floats={name: np.round(tensors[name] * 16) / 16 for name in ("active", "y")})

    model = regression.load(float_network(tmp_path / "model.onnx"), plugins=[Foreign(answer)])
    inputs = {"x": np.random.default_rng(1).normal(size=(4, 1, 2, 6, 6)).astype("f4")}
    found = explain(model, inputs, "float", rule=Rule(min_snr_db=30)).divergences[0]
    assert (found["node"], found["cause"], found["pattern"].startswith(word)) == (node, cause, True)


def test_a_lost_relu_that_saturates_is_not_taken_for_another_activation(project):
    project.hooks("""
        def pytest_regression_build():
            return regression.Build()

        def pytest_regression_infer(stage, model, inputs):
            if stage != "float":
                sums = inputs["x"] * np.float32([0.9, 4, -4, 0.7]) - np.float32([0, 3, 3, 0])
                codes = np.rint((sums if stage == "csim" else sums.clip(0)) * 120).clip(-128, 127)
                return regression.Result(fixed={"y": codes.astype("i1")}, quantization={"y": 1 / 120})
    """)
    arrays = {"w": np.diag(np.float32([0.9, 4, -4, 0.7])), "b": np.float32([0, -3, -3, 0])}
    nodes = [
        helper.make_node("Gemm", ["x", "w", "b"], ["s"], "dense"),
        helper.make_node("Relu", ["s"], ["y"]),
    ]
    model = projects.assemble(nodes, {"x": [1, 4]}, {"y": [1, 4]}, arrays)
    np.savez(project.case(model=model, stages=["fixed", "csim"]) / "inputs.npz", **projects.samples(24))
    project.run().assert_outcomes(failed=1)
    assert project.entry()["divergences"][0]["cause"] == Cause.MISSING_CLAMP


def test_an_input_zero_point_that_a_kernel_ignores_is_named(image_model):
    device = black_box.parsed(image_model[0])
    [tensor] = [each for each in device.subgraphs[0].tensors if each.name == b"x"]
    tensor.quantization.zeroPoint = np.zeros(1, np.int64)

    def answer(model, inputs, _):
        codes = black_box.run(black_box.packed(device), model.quantize_inputs(inputs).values())
        return regression.Result(fixed={"head": codes})

    found = first(*image_model, answer)
    assert (found["node"], found["cause"]) == ("stem", Cause.ATTRIBUTE)
    assert found["pattern"].startswith("input zero point is not subtracted")


@pytest.fixture(scope="module")
def accumulator(tmp_path_factory):
    """A float SVDF between two int8 ends, which LiteRT runs with a memory of its own."""
    b = FileBuilder("float32")
    x = b.input(1, 6, name="x", dtype="int8", parameters=(0.02, 0))
    real, summed = b.operator("DEQUANTIZE", [x], b.tensor((1, 6))), b.tensor((1, 8), name="memory")
    operands = [real, b.constant(8, 6), b.constant(8, 4), b.constant(8), b.tensor((1, 32), isVariable=True)]
    b.operator("SVDF", operands, summed, "SVDF", rank=1)
    b.operator("QUANTIZE", [summed], b.output(1, 8, name="y", dtype="int8", parameters=(0.2, 0)))
    return b.save(tmp_path_factory.mktemp("state") / "model.tflite"), b.samples(8)


def keeping(model, inputs, _):
    return black_box.infer(model, inputs)


def forgetting(model, inputs, _):
    steps = [black_box.infer(model, {"x": each[None]}).fixed["y"] for each in inputs["x"]]
    return regression.Result(fixed={"y": np.concatenate(steps)})


@pytest.mark.parametrize(
    ("device", "settings", "cause"),
    [(keeping, {}, Cause.STATE_NOT_RESET), (forgetting, {"state": {}}, Cause.STATE_NOT_KEPT)],
)
def test_state_inside_a_node_is_named_from_the_outputs(accumulator, device, settings, cause):
    found = first(*accumulator, device, **settings)
    assert (found["node"], found["cause"]) == ("memory", cause)


@pytest.mark.parametrize("settings", [{}, {"state": {}}])
def test_a_device_that_was_never_reset_is_not_called_unstable(accumulator, settings):
    history = [accumulator[1]["x"][::-1]]

    def answer(model, inputs, _):
        history.append(inputs["x"])
        result = black_box.infer(model, {"x": np.concatenate(history)})
        return regression.Result(fixed={"y": result.fixed["y"][-len(inputs["x"]) :]})

    assert first(*accumulator, answer, **settings)["cause"] == Cause.STATE_NOT_RESET


def test_a_mismatch_after_a_cpu_node_says_whose_reference_it_is(accumulator):
    def answer(model, inputs, level):
        return regression.Result(fixed={"y": forgetting(model, inputs, level).fixed["y"] ^ 1})

    found = explain(regression.load(accumulator[0], plugins=[Hook(answer)]), accumulator[1])
    text = "\n".join(found.lines)
    assert (found.divergences[0]["cause"], found.divergences[0]["node"]) == (Cause.UNKNOWN, "x to y")
    assert "'memory' (SVDF) is a CPU node, so the reference from there on is" in text


def test_state_that_is_not_fed_back_is_named_against_float():
    path, state = FIXTURES / "digits_stream/model.onnx", {"state": "next_state"}
    inputs = dict(np.load(path.with_name("inputs.npz")))
    session = onnxruntime.InferenceSession(path)

    class Foreign(Hook):
        def pytest_regression_build(self):
            return regression.Build()

    def answer(model, inputs, _):
        steps = [
            session.run(None, dict(zip(inputs, each, strict=True)))
            for each in zip(*inputs.values(), strict=True)
        ]
        return regression.Result(floats=dict(zip(model.outputs.names, zip(*steps, strict=True), strict=True)))

    model = regression.load(path, plugins=[Foreign(answer)], state=state)
    found = explain(model, model.interface.prepare(inputs), "float", rule=Rule(min_snr_db=60)).divergences[0]
    assert (found["tensor"], found["cause"]) == ("state", Cause.STATE_NOT_KEPT)


def table(path, float_model, inputs):
    model = regression.load(path, float_model=float_model)
    return layer_table(model, *(model.run(stage, inputs, 2) for stage in ("float", "fixed")))


def test_a_relu_that_a_qdq_file_lost_is_located_and_more_bits_are_not_advised(tmp_path):
    random = np.random.default_rng(0)
    nodes = [
        helper.make_node("MatMul", ["x", "w0"], ["a"], name="first"),
        helper.make_node("MatMul", ["a", "w1"], ["b"], name="second"),
        helper.make_node("Relu", ["b"], ["c"]),
        helper.make_node("MatMul", ["c", "w2"], ["y"], name="third"),
    ]
    arrays = {f"w{n}": random.normal(size=(4, 4)).astype("f4") for n in range(3)}
    onnx.save(projects.assemble(nodes, {"x": [1, 4]}, {"y": [1, 4]}, arrays), tmp_path / "float.onnx")
    # Under other names, so that only the structure can pair them.
    lost = [helper.make_node("MatMul", each[:2], each[2:3], name=each[3]) for each in (
        ("x", "w0", "p", "first"), ("p", "w1", "q", "second"), ("q", "w2", "y", "third")
    )]  # fmt: skip
    onnx.save(projects.assemble(lost, {"x": [1, 4]}, {"y": [1, 4]}, arrays), tmp_path / "lost.onnx")
    samples = iter({"x": each} for each in projects.samples()["x"])
    reader = type(
        "Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(samples, None)}
    )
    quantization.quantize_static(tmp_path / "lost.onnx", tmp_path / "int8.onnx", reader())
    layers = table(tmp_path / "int8.onnx", tmp_path / "float.onnx", projects.samples())
    lines = explain_loss(regression.load(tmp_path / "int8.onnx"), layers, None, None, SampleSet({})).lines
    assert lines[2].startswith("  'second' (MatMul)")
    assert "a Relu was lost" in lines[3]
    assert "16 bits" not in "".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantised", "original"),
    [
        ("mlperf_resnet8", "model_int8.tflite", "model_float.tflite"),
        ("mlperf_resnet8", "model_int8.tflite", "model.onnx"),
        ("mlperf_resnet8", "model_qdq.onnx", "model.onnx"),
        ("mlperf_ad", "model_qdq.onnx", "model.onnx"),
        ("mlperf_vww", "model_int8.tflite", "model.onnx"),
    ],
)
def test_the_layers_of_published_twins_are_paired(shared_models, name, quantised, original):
    home = shared_models / name
    [samples] = np.load(home / "inputs.npz").values()
    layers = table(
        home / quantised, home / original, {regression.load(home / quantised).inputs[0].name: samples[:2]}
    )
    # A wrong pair would be unrelated values, at about 0 dB.
    assert min(each["isolated_snr_db"] or 99 for each in layers if each["macs"]) > 10
