"""Whole files: CPU nodes, state, dynamic shapes, oddities and damage."""

import sys

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")

from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import regression
from regression import frontends
from regression.compare import snr_db
from regression.core.errors import ModelError, SettingsError
from regression.core.runtimes.tflite import litert
from regression.graph import ops
from regression.graph.segments import segments
from tests.support.tflite import FileBuilder, run_litert, run_ours
from tests.support.tflite_operators import FILES, SAME, conv, dense, move


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.tflite"


def cpu_nodes(graph):
    return [node.file_op for node in graph.nodes if node.op == "cpu"]


def run_runtime(path, samples, reset=True):
    runtime = frontends.open_runtime(path, {name: values.shape[1:] for name, values in samples.items()})
    results = []
    for sample in zip(*samples.values(), strict=True):
        if reset:
            runtime.reset()
        results.append(runtime.run(dict(zip(samples, sample, strict=True)), every_tensor=True))
    return {name: np.stack([each[name] for each in results]) for name in results[0]}


def assert_contains(actual, expected):
    np.testing.assert_equal({name: actual[name] for name in expected}, expected)


def test_an_operator_with_no_kernel_runs_in_litert_between_segments(path):
    b = FileBuilder()
    unit = b.operator("L2_NORMALIZATION", [dense(b)], b.output(6, 12, parameters=(1 / 128, 0)), "L2Norm")
    b.operator(
        "ARG_MAX",
        [dense(b, unit, (5, 12)), b.integers(1)],
        b.output(6, dtype="int32", parameters=(0, 0)),
        "ArgMax",
        outputType=2,
    )
    samples = b.samples(5)
    graph, actual = run_ours(b.save(path), samples, "litert")
    assert cpu_nodes(graph) == ["L2_NORMALIZATION", "ARG_MAX"]
    assert len(segments(graph)) == 2
    assert_contains(actual, run_litert(path, samples))


def test_padding_that_tflite_micro_leaves_undefined_is_left_to_litert(path):
    b = FileBuilder()
    move(b, "SPACE_TO_BATCH_ND", [[2, 2], [[1, 1], [0, 2]]], (4, 3, 4, 8))
    assert cpu_nodes(frontends.read_graph(b.save(path), {})) == ["SPACE_TO_BATCH_ND"]


def test_a_translation_that_differs_from_litert_becomes_a_cpu_node(path):
    b = FileBuilder()
    b.operator("MAXIMUM", [b.input(50), b.input(50, span=1)], b.output(50))
    samples = b.samples(2)
    graph, actual = run_ours(b.save(path), samples)
    assert "would not compute what LiteRT does" in graph.nodes[0].attrs["reason"]
    assert_contains(actual, run_litert(path, samples))


@pytest.mark.parametrize(("dtype", "length"), [("int8", 600), ("uint8", 512), ("int8", 5000)])
def test_a_flat_softmax_that_aborts_the_runtimes_is_read_and_run(path, dtype, length):
    b, least = FileBuilder(dtype), np.iinfo(dtype).min
    ends = [b.input(1, length, span=30)], b.output(1, length, parameters=(1 / 256, least))
    b.operator("SOFTMAX", *ends, "Softmax", beta=1.0)
    samples = b.samples(3)
    samples["t0"][1] = 7
    plain = run_litert(b.save(path), {"t0": samples["t0"][::2]})["t1"]
    for shares in run_ours(path, samples)[1]["t1"], (runtime := run_runtime(path, samples)["t1"]):
        assert np.abs((shares[1].astype(int) - least) - 256 / length).max() <= 0.5
    np.testing.assert_array_equal(runtime[::2], plain)


def test_mediapipes_transposed_convolution_runs_on_the_device(path):
    b = FileBuilder("float32")
    x = b.input(1, 4, 5, 3)
    b.operator("Convolution2DTransposeBias", [x, *b.weights(x, (2, 3, 3, 3))], b.output(1, 8, 15, 2))
    b.main.operators[0].customOptions = np.array([1, 3, 2], "<i4").view(np.uint8)
    samples = b.samples(2)
    graph = frontends.read_graph(b.save(path), {})
    assert [node.op for node in graph.nodes] == ["conv_transpose"]
    for name, values in run_litert(path, samples, "AUTO").items():
        np.testing.assert_allclose(run_runtime(path, samples)[name], values, atol=1e-5)


def test_force_float_moves_a_node_to_the_cpu(path):
    b = FileBuilder("float32")
    conv(b)
    graph = frontends.read_graph(b.save(path), {}, ["t3"])
    assert cpu_nodes(graph) == ["CONV_2D"]
    assert ops.macs(graph.nodes[0], graph) == 2 * 9 * 8 * 6 * 36
    with pytest.raises(SettingsError, match=r"no node 't33'. Did you mean 't3'"):
        frontends.read_graph(path, {}, ["t33"])


def test_float_ends_are_quantised_as_tflite_does(path, micro):
    b = FileBuilder()
    codes = b.operator("QUANTIZE", [b.input(1, 20, dtype="float32")], b.output(1, 20, parameters=(0.25, 3)))
    b.operator("DEQUANTIZE", [dense(b, codes)], b.output(1, 12, dtype="float32"))
    ties = {"t0": np.arange(-300, 300, dtype=np.float32).reshape(30, 1, 20) / 8}
    model = regression.load(b.save(path))
    actual, expected = model.run("fixed", ties, dump_level=2), micro(path, ties)
    assert not cpu_nodes(model.graph)
    np.testing.assert_array_equal(actual.fixed["t1"], expected["t1"])
    np.testing.assert_array_equal(actual.floats["t5"], expected["t5"])


def handle(b):
    resource = b.tensor([])
    b.current.tensors[resource].type = schema.TensorType.RESOURCE
    return b.operator("VAR_HANDLE", [], resource, "VarHandle", sharedName="total")


def accumulator(b):
    """Adds each sample to a resource variable that starts from 3."""
    b.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    variable, x = handle(b), b.input(1, 4, parameters=(0.01, 0))
    before = b.operator("READ_VARIABLE", [variable], b.output(1, 4, parameters=(0.1, -5)))
    after = b.operator("ADD", [x, before], b.output(1, 4, like=before), "Add")
    b.operator("ASSIGN_VARIABLE", [variable, after], [])
    b.main.outputs = [after]
    b.subgraph()
    b.operator("ASSIGN_VARIABLE", [handle(b), b.tensor((1, 4), (0.1, -5), data=np.full(4, 25))], [])
    return ["READ_VARIABLE", "ASSIGN_VARIABLE"]


def svdf(b):
    """A layer that keeps its memory in a variable tensor."""
    x = b.input(1, 6, parameters=(0.02, 0))
    features = b.tensor((4, 6), (0.01, 0), data=b.noise((4, 6)))
    times = b.tensor((4, 3), (1e-4, 0), "int16", b.noise((4, 3), "int16") // 4)
    bias, memory = (
        b.tensor([4], (1e-7, 0), "int32", [0] * 4),
        b.tensor((1, 12), (1e-3, 0), "int16", isVariable=True),
    )
    b.operator(
        "SVDF", [x, features, times, bias, memory], b.output(1, 4), "SVDF", rank=1, fusedActivationFunction=1
    )
    return []


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("build", [accumulator, svdf])
def test_state_is_reset_between_samples_unless_they_are_a_stream(build, streaming, path, micro):
    b = FileBuilder()
    on_cpu, samples = build(b), b.samples(6)
    expected = micro(b.save(path), samples, keep_state=streaming)
    graph, actual = run_ours(path, samples, streaming=streaming)
    assert cpu_nodes(graph) == on_cpu
    assert_contains(actual, expected)
    assert_contains(ops.execute.execute(graph, samples, dump_level=2, streaming=streaming), expected)
    assert_contains(run_runtime(path, samples, reset=not streaming), expected)
    other = micro(path, samples, keep_state=not streaming)
    assert not np.array_equal(other[graph.outputs[0]], expected[graph.outputs[0]])


def test_a_branch_runs_with_its_subgraphs(path):
    b = FileBuilder("float32")
    inputs = [b.input(1, dtype="bool", parameters=(0, 0)), b.input(3)]
    b.operator("IF", inputs, b.output(3), "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    for kind in ("ABS", "NEG"):
        b.subgraph().outputs.append(b.operator(kind, [b.input(3)], b.output(3)))
    samples = {"t0": np.array([[True], [False]]), "t1": np.float32([[1, -2, 3]] * 2)}
    assert run_ours(b.save(path), samples)[1]["t2"].tolist() == [[1, 2, 3], [-1, 2, -3]]


def test_a_model_with_variables_inside_a_branch_is_one_cpu_node(path):
    b = FileBuilder("float32")
    b.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=2)
    inputs = [b.input(1, dtype="bool", parameters=(0, 0)), b.input(1)]
    b.operator("IF", inputs, b.output(1), "If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    branch, variable = b.subgraph(), handle(b)
    total = b.operator(
        "ADD", [b.input(1), b.operator("READ_VARIABLE", [variable], b.output(1))], b.output(1), "Add"
    )
    b.operator("ASSIGN_VARIABLE", [variable, total], [])
    branch.outputs.append(total)
    b.subgraph()
    b.operator("ASSIGN_VARIABLE", [handle(b), b.tensor([1], data=[10])], [])
    samples = {"t0": np.ones((3, 1), bool), "t1": np.float32([[1], [2], [3]])}
    graph, separate = run_ours(b.save(path), samples)
    assert cpu_nodes(graph) == ["MODEL"]
    assert separate["t2"].ravel().tolist() == [11, 12, 13]
    assert run_ours(path, samples, streaming=True)[1]["t2"].ravel().tolist() == [11, 13, 16]


def test_dynamic_dimensions_are_settled_and_shape_arithmetic_is_folded(path):
    b = FileBuilder()
    x = b.input(1, 1, 1, 4, shapeSignature=[-1, -1, -1, 4])
    y = b.operator(
        "CONV_2D",
        [x, *b.weights(x, (2, 3, 3, 4))],
        b.output(1, 1, 1, 2),
        "Conv2D",
        strideH=2,
        strideW=1,
        padding=SAME,
    )
    shape = b.operator("SHAPE", [y], b.tensor([4], dtype="int32"), "Shape", outType=2)
    batch = b.operator("SLICE", [shape, b.integers([0]), b.integers([1])], b.tensor([1], dtype="int32"))
    flat = b.operator(
        "CONCATENATION", [batch, b.integers([-1])], b.tensor([2], dtype="int32"), "Concatenation"
    )
    b.operator("RESHAPE", [y, flat], b.output(1, 2, like=y))
    assert frontends.describe(b.save(path)).inputs[0].shape == (None, None, None, 4)
    assert frontends.describe(path, {"t0": (2, 6, 5, 4)}).outputs[0].shape == (2, 30)
    samples = {"t0": b.noise((3, 2, 6, 5, 4))}
    graph, actual = run_ours(path, samples)
    assert [node.op for node in graph.nodes] == ["conv", "reshape"]
    assert_contains(run_runtime(path, samples), actual)


def test_a_detector_gets_the_output_shapes_that_its_file_leaves_out(path):
    b = FileBuilder("uint8")
    inputs = [
        b.input(1, 6, 4),
        b.input(1, 6, 3, parameters=(1 / 256, 0)),
        b.tensor((6, 4), (0.01, 0), data=b.noise((6, 4)) | 1),
    ]
    b.operator("TFLite_Detection_PostProcess", inputs, [b.tensor([], dtype="float32") for _ in range(4)])
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    options |= dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 10.0)
    options |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.99}
    b.main.operators[0].customOptions = list(flexbuffers.Dumps(options))
    assert [port.shape for port in frontends.describe(b.save(path)).outputs] == [
        (1, 3, 4),
        (1, 3),
        (1, 3),
        (1,),
    ]
    samples = b.samples(2)
    assert_contains(run_ours(path, samples)[1], run_litert(path, samples))


def test_half_precision_weights_are_folded(path):
    b = FileBuilder("float32")
    stored = b.tensor((3, 5), dtype="float16", data=(weights := b.noise((3, 5), "float16")))
    inputs = [b.input(1, 5), b.operator("DEQUANTIZE", [stored], b.output(3, 5)), -1]
    b.operator("FULLY_CONNECTED", inputs, b.output(1, 3), "FullyConnected")
    (node,) = frontends.read_graph(b.save(path), {}).nodes
    np.testing.assert_array_equal(node.arrays["weights"], weights)


def test_four_bit_weights_are_unpacked(path, micro):
    b = FileBuilder()
    dense(b)
    b.main.tensors[1].type = schema.TensorType.INT4
    b.model.buffers[1].data = b.model.buffers[1].data[:120]
    samples = b.samples(3)
    graph, actual = run_ours(b.save(path), samples)
    assert not cpu_nodes(graph)
    assert_contains(actual, micro(path, samples))


def quantization_of(b, position):
    return b.main.tensors[b.main.operators[0].inputs[position]].quantization


ODDITIES = {
    "bias on the filter's axis": (
        "depthwise",
        lambda b: vars(quantization_of(b, 2)).update(quantizedDimension=3),
    ),
    "one zero point for many scales": ("conv", lambda b: vars(quantization_of(b, 1)).update(zeroPoint=[0])),
    "filter zero points": ("conv", lambda b: vars(quantization_of(b, 1)).update(zeroPoint=[3] * 6)),
    "a dead channel's scale of 0": ("conv", lambda b: quantization_of(b, 1).scale.__setitem__(2, 0.0)),
    "no bias": ("conv", lambda b: b.main.operators[0].inputs.pop()),
    "a bias of four axes": ("depthwise", lambda b: vars(b.main.tensors[2]).update(shape=[1, 1, 1, 4])),
    "a version from the future": ("conv", lambda b: vars(b.model.operatorCodes[0]).update(version=99)),
    "a reshape with no shape": ("reshape", lambda b: b.main.operators[0].inputs.pop()),
    "output axes grouped otherwise": ("dense", lambda b: vars(b.main.tensors[3]).update(shape=[3, 2, 12])),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_what_tflite_micro_overlooks_is_not_refused(oddity, path, micro, monkeypatch):
    b, (name, change) = FileBuilder(), ODDITIES[oddity]
    FILES[name][1](b)
    change(b)
    samples = b.samples(3)
    expected = micro(b.save(path), samples)
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    graph, actual = run_ours(path, samples)
    assert not cpu_nodes(graph)
    assert_contains(actual, expected)
    assert_contains(run_runtime(path, samples), run_ours(path, samples, "litert")[1])


def test_an_operator_that_only_tflite_micro_has_runs_there(path, micro, monkeypatch):
    b = FileBuilder("int16")
    window = b.tensor([8], data=np.arange(8) * 500)
    b.operator("SignalWindow", [b.input(1, 8), window], b.output(1, 8))
    b.main.operators[0].customOptions = list(flexbuffers.Dumps({"shift": 12}))
    samples = b.samples(2)
    expected = micro(b.save(path), samples)
    assert_contains(run_ours(path, samples)[1], expected)
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    with pytest.raises(ModelError, match=r"SignalWindow.*pip install --pre tflite-micro"):
        run_ours(path, samples)


def test_an_unknown_custom_operator_is_named(path):
    b = FileBuilder()
    b.operator("Mystery", [b.input(4)], b.output(4))
    assert frontends.describe(b.save(path)).operators == {"Mystery": 1}
    with pytest.raises(ModelError, match=r"node 't1' \(Mystery\) has no kernel"):
        frontends.read_graph(path, {})


def test_empty_and_repeated_names_stay_distinct(path):
    b = FileBuilder()
    dense(b, dense(b, dense(b), (20, 12)))
    for index, tensor in enumerate(b.main.tensors):
        tensor.name = "same" if index else None
    graph = frontends.read_graph(b.save(path), {})
    assert [*graph.inputs, *(node.outputs[0] for node in graph.nodes)] == [
        "tensor_0",
        "same_3",
        "same_6",
        "same",
    ]


def test_a_vela_file_is_described_and_refused_as_a_source(path):
    b = FileBuilder()
    b.operator("ethos-u", [b.input(1, 4)], b.output(1, 2))
    assert frontends.describe(b.save(path)).compiled
    with pytest.raises(ModelError, match="Vela"):
        frontends.read_graph(path, {})


def test_damaged_files_are_refused_or_run(path, monkeypatch):
    b = FileBuilder()
    dense(b, conv(b), (4, 432))
    content, refused = b.save(path).read_bytes(), 0
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    for length in range(8, len(content) - 8, 211):
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match="truncated or damaged"):
            frontends.describe(path)
    for position in b.random.integers(8, 700, 60):
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x44]) + content[position + 1 :])
        try:
            run_ours(
                path,
                {
                    port.name: np.zeros((1, *port.shape), port.dtype)
                    for port in frontends.describe(path).inputs
                },
            )
        except ModelError:
            refused += 1
    assert refused


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    with pytest.raises(ModelError, match=r"pip install 'pytest-npu-regression\[tflite\]'"):
        litert()


def test_a_provider_is_refused(path):
    b = FileBuilder()
    dense(b)
    with pytest.raises(SettingsError, match="CUDAExecutionProvider"):
        frontends.open_runtime(b.save(path), {}, provider="CUDAExecutionProvider")


def test_a_float_file_is_a_runtime_and_a_source(shared_models):
    folder = shared_models / "mlperf_resnet8"
    inputs = {name: values[:12] for name, values in np.load(folder / "inputs.npz").items()}
    model = regression.load(folder / "model_float.tflite", calibration=inputs)
    exact, fixed = (model.run(stage, inputs).floats["Identity"] for stage in ("float", "fixed"))
    assert snr_db(regression.load(folder / "model.onnx").run("float", inputs).floats["Identity"], exact) > 80
    assert snr_db(exact, fixed) > 15
    assert not cpu_nodes(model.graph)
