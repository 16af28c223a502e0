"""Already quantised ONNX: the file's scales are kept, and each layer is within a step of ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as ort

import regression
from regression import frontends
from regression.core.errors import RegressionError
from regression.graph import ops
from tests.support.onnx_text import expected, normal, samples, save

NETWORK = """(float[1,4,8,8] x) => (float[1,5] y, float[1,3,8,8] map) {
    c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)
    r1 = Relu(c1)
    c2 = Conv<group=6, pads=[1,1,1,1]>(r1, w2)
    l = LeakyRelu<alpha=0.1>(c2)
    a = Add(l, r1)
    s = Sigmoid(a)
    m = Mul(s, c2)
    j = Concat<axis=1>(m, r1)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(j)
    map = ConvTranspose<strides=[2,2]>(p, w3)
    v = AveragePool<kernel_shape=[2,2], strides=[2,2]>(p)
    g = GlobalAveragePool(v)
    f = Reshape(g, flat)
    d = Gemm<transB=1>(f, w4, b4)
    e = MatMul(d, w5)
    o = Add(e, b5)
    y = Softmax<axis=1>(o)
}"""
WEIGHTS = {
    **{
        "w1": normal(6, 4, 3, 3) / 6,
        "b1": normal(6),
        "w2": normal(6, 1, 3, 3) / 3,
        "w3": normal(12, 3, 2, 2),
    },
    **{"flat": [1, 12], "w4": normal(7, 12) / 3, "b4": normal(7), "w5": normal(7, 5) / 3, "b5": normal(5)},
}


class Reader(ort.CalibrationDataReader):
    def __init__(self, inputs):
        self.samples = iter([{"x": each} for each in inputs["x"]])

    def get_next(self):
        return next(self.samples, None)


def assert_layers_within_a_step(path, sample):
    """Each layer gets ONNX Runtime's tensors as its input. Returns the model."""
    model = regression.load(path)
    graph = model.graph
    runtime = frontends.open_runtime(path, {})
    theirs = {name: each[None] for name, each in runtime.run(sample, every_tensor=True).items()}
    stored = {name: each.data[None] for name, each in graph.tensors.items() if each.data is not None}
    for name in theirs.keys() & graph.tensors.keys():
        parameters = graph.tensors[name].quantization
        is_real = theirs[name].dtype.kind == "f"
        stored[name] = parameters.quantize(theirs[name]) if parameters and is_real else theirs[name]
        assert is_real or parameters == runtime.quantization.get(name)
    for node in graph.nodes:
        results = ops.run_integer(node, graph, [stored[name] for name in node.inputs])
        for name, ours in zip(node.outputs, results, strict=True):
            allowed = 1 if graph.tensors[name].quantization else 1e-3
            difference = np.abs(ours.astype(np.float64) - stored.setdefault(name, ours))
            assert difference.max() <= allowed, f"{node.name} ({node.file_op})"
    return model


def host_operators(model):
    return {node.file_op for node in model.graph.nodes if node.op == "cpu"}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("form", "activations", "weights"),
    [
        ("QDQ", "QInt8", "QInt8"),
        ("QDQ", "QUInt8", "QUInt8"),
        ("QDQ", "QUInt16", "QInt8"),
        ("QDQ", "QInt16", "QInt16"),
        ("QOperator", "QUInt8", "QInt8"),
        ("QOperator", "QUInt8", "QUInt8"),
        ("QOperator", "QInt8", "QInt8"),
    ],
)
def test_static_quantisation_by_onnx_runtime(tmp_path, form, activations, weights, per_channel):
    source = save(tmp_path, NETWORK, **WEIGHTS)
    inputs, path = samples(source, 6), tmp_path / "quantized.onnx"
    types = {"activation_type": ort.QuantType[activations], "weight_type": ort.QuantType[weights]}
    ort.quantize_static(source, path, Reader(inputs), ort.QuantFormat[form], per_channel=per_channel, **types)
    assert frontends.describe(path).quantized
    model = assert_layers_within_a_step(path, {"x": inputs["x"][0]})
    # QOperator has no ConvTranspose, so that one stays in float.
    assert host_operators(model) == ({"ConvTranspose"} if form == "QOperator" else set())


def test_dynamic_quantisation_keeps_its_weights_and_is_calibrated(tmp_path):
    source = save(tmp_path, NETWORK, **WEIGHTS)
    inputs, path = samples(source, 6), tmp_path / "dynamic.onnx"
    ort.quantize_dynamic(source, path, weight_type=ort.QuantType.QUInt8)
    model = regression.load(path, calibration=inputs)
    layers = [node for node in model.source_graph.nodes if node.op in ("conv", "dense")]
    assert [node.arrays["weights"].dtype.kind for node in layers] == ["i"] * 4
    assert not host_operators(model)
    np.testing.assert_allclose(model.run("fixed", inputs).floats["y"], expected(path, inputs)["y"], atol=0.05)
    # The layer goes by the node that ends it, so this name would move nothing.
    product = next(node.output[0] for node in onnx.load(path).graph.node if node.op_type == "ConvInteger")
    with pytest.raises(RegressionError, match="force_float: the model computes no node"):
        regression.load(path, calibration=inputs, force_float=[product]).run("fixed", inputs)


def test_layers_whose_result_stays_in_float_hand_over_their_sums(tmp_path):
    text = """(float[1,2,4,4] x) => (float[] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        qw = QuantizeLinear<axis=0>(w, ws, wz) dw = DequantizeLinear<axis=0>(qw, ws, wz)
        c = Conv(d, dw, b) r = Relu(c) y = Add(r, x)
    }"""
    scales = {"s": 0.03, "z": np.int8(3), "ws": [0.02, 0.01], "wz": np.zeros(2, np.int8)}
    path = save(tmp_path, text, w=normal(2, 2, 1, 1), b=normal(2), **scales)
    model = assert_layers_within_a_step(path, {"x": normal(1, 2, 4, 4)})
    assert model.graph.tensors["r"].dtype == np.int32
    assert host_operators(model) == {"Add"}
    inputs = samples(path)
    np.testing.assert_array_equal(model.run("csim", inputs).fixed["y"], model.run("fixed", inputs).fixed["y"])


def test_weights_that_are_transposed_after_dequantising_keep_their_codes(tmp_path):
    text = """(int8[1,3] x) => (int8[] y) {
        d = DequantizeLinear(x, s, z) dw = DequantizeLinear<axis=0>(w, ws) t = Transpose(dw)
        p = MatMul(d, t) y = QuantizeLinear(p, s, z)
    }"""
    codes = np.array([[1, -2, 3], [4, 5, -6]], np.int8)
    path = save(tmp_path, text, w=codes, ws=[0.1, 0.05], s=0.5, z=np.int8(-4))
    model = assert_layers_within_a_step(path, {"x": np.array([[100, -50, 7]], np.int8)})
    np.testing.assert_array_equal(model.graph.nodes[0].arrays["weights"], codes)
    assert frontends.describe(path).inputs[0].quantization.zero_point == -4


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear<axis=1>(x, many) d = DequantizeLinear<axis=1>(q, many) y = Tanh(d)",
        "q = QuantizeLinear(x, s) d = DequantizeLinear(q, other) y = Tanh(d)",
        "q = QuantizeLinear(x, s) c = Clip(q, low, high) y = DequantizeLinear(c, s)",
        "q = QuantizeLinear(x, s, low) p = Pad(q, pads) y = DequantizeLinear(p, s, low)",
    ],
)
def test_unusual_uses_of_codes_keep_their_meaning(tmp_path, body):
    constants = {"many": [0.1, 0.2, 0.3], "s": 0.02, "other": 0.04, "low": np.uint8(9), "high": np.uint8(40)}
    path = save(tmp_path, f"(float[2,3] x) => (float[] y) {{{body}}}", pads=[0, 1, 0, 1], **constants)
    inputs = samples(path)
    result = regression.load(path, calibration=inputs).run("fixed", inputs)
    np.testing.assert_allclose(result.floats["y"], expected(path, inputs)["y"], atol=0.02)


@pytest.mark.parametrize(
    ("file", "on_host"),
    [
        ("mlperf_ad/model_qdq.onnx", set()),
        ("mlperf_kws_qdq/model.onnx", {"Softmax"}),
        ("mlperf_resnet8/model_qdq.onnx", {"Softmax"}),
        ("mnist_8/model_convinteger.onnx", set()),
        ("shufflenet_v2_qoperator/model.onnx", set()),
    ],
)
def test_published_files(shared_models, file, on_host):
    path = shared_models / file
    (port,) = frontends.describe(path).inputs
    (stacked,) = np.load(path.parent / "inputs.npz").values()
    assert host_operators(assert_layers_within_a_step(path, {port.name: stacked[0]})) == on_host


def test_float32_rounding_reproduces_onnx_runtime_end_to_end(shared_models):
    path = shared_models / "mlperf_kws_qdq/model.onnx"
    inputs = {"input_1": np.load(path.parent / "inputs.npz")["input_1"][:8]}
    result = regression.load(path, platform="xnnpack").run("fixed", inputs)
    np.testing.assert_allclose(result.floats["dense"], expected(path, inputs)["dense"], atol=1e-6)


@pytest.mark.parametrize("form", ["blocks", "transposed blocks", "floats"])
def test_weights_that_no_kernel_takes_are_not_quantised_again(tmp_path, form):
    random = np.random.default_rng(0)
    codes = random.integers(-8, 8, (256, 16)).astype(np.int8)
    scales = random.uniform(0.01, 0.02, (8, 16)).astype(np.float32)
    x = random.uniform(-1, 1, (32, 1, 256)).astype(np.float32)
    scales[0] *= 12  # large weights on quiet features, which one scale for a channel cannot serve
    x[..., :32] /= 12
    weights, constants = {
        "blocks": ("w = DequantizeLinear<axis=0, block_size=32>(c, s)", {"c": codes, "s": scales}),
        "transposed blocks": (
            "t = DequantizeLinear<axis=1, block_size=32>(c, s) w = Transpose(t)",
            {"c": codes.T, "s": scales.T},
        ),
        "floats": ("", {"w": codes * scales.repeat(32, axis=0)}),
    }[form]
    text = f"""(float[1,256] x) => (float[1,16] y) {{
        {weights}
        xq = QuantizeLinear(x, sx, z)
        xf = DequantizeLinear(xq, sx, z)
        sum = MatMul(xf, w)
        yq = QuantizeLinear(sum, sy, z)
        y = DequantizeLinear(yq, sy, z)
    }}"""
    path = save(tmp_path, text, 21, sx=1 / 127, sy=0.019, z=np.int8(0), **constants)
    found = regression.load(path).run("fixed", {"x": x}).floats["y"]
    assert np.abs(found - expected(path, {"x": x})["y"]).max() < 1.5 * 0.019
