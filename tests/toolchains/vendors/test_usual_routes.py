"""The real toolchains, with the settings of their makers' examples."""

import numpy as np
import onnx
import pytest
from onnx import helper

import regression
from regression.core.errors import BuildError, SettingsError
from tests.support import projects

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (3, 1, 3, 12, 16))
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
IMAGENET = {"x": ((PIXELS - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))).astype(np.float32)}
WEIGHTS = {
    "w1": RANDOM.normal(0, 0.2, (8, 3, 3, 3)).astype(np.float32),
    "w2": RANDOM.normal(0, 0.3, (4, 8, 1, 1)).astype(np.float32),
}


def network(*more_nodes, output="y", **more_inputs):
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["a"], "stem", pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["r"]),
        helper.make_node("Conv", ["r", "w2"], ["y"], "head"),
        *more_nodes,
    ]
    return projects.assemble(nodes, {"x": [1, 3, 12, 16], **more_inputs}, {output: [1, 4, 12, 16]}, WEIGHTS)


def load(folder, base, options=None, *, model=None, samples=IMAGENET, **settings):
    if model is None or isinstance(model, onnx.ModelProto):
        onnx.save(model or network(), folder / "model.onnx")
        model = folder / "model.onnx"
    chips = {"mine": {"base": base, "options": options or {}}}
    return regression.load(model, platform="mine", chips=chips, calibration=samples, **settings)


def snr_db(model, stage, samples=IMAGENET):
    expected, found = (model.run(name, samples).floats[model.outputs[0].name] for name in ("float", stage))
    return 10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2))


def write_qdq(folder):
    """By ONNX Runtime's own quantiser."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rest = iter(IMAGENET["x"])

        def get_next(self):
            return next(({"x": sample} for sample in self.rest), None)

    onnx.save(network(), folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "qdq.onnx", Reader(), per_channel=True)
    return folder / "qdq.onnx"


@pytest.mark.parametrize(
    "platform",
    [
        pytest.param("rknn-rk3588", marks=pytest.mark.toolchain("rknn")),
        pytest.param("qnn-htp-v75", marks=pytest.mark.toolchain("qnn")),
    ],
)
def test_a_qdq_file_is_taken(project, platform):
    folder = project.case(text=f'platforms = ["{platform}"]\ntolerance.fixed.min_snr_db = 35')
    write_qdq(folder).replace(folder / "model.onnx")
    np.savez(folder / "inputs.npz", **IMAGENET)
    project.run("--regression-strict").assert_outcomes(passed=1)


@pytest.mark.toolchain("rknn")
class TestRknn:
    def test_it_normalises_one_input_and_drops_another(self, tmp_path):
        samples = IMAGENET | {"spare": np.zeros((3, 1, 2), np.float32)}
        options = {"mean_values": [MEAN, [0, 0]], "std_values": [STD, [1, 1]]}
        model = load(tmp_path, "rknn-rk3588", options, model=network(spare=[1, 2]), samples=samples)
        assert snr_db(model, "fixed", samples) > 30

    def test_the_wrong_normalisation_is_not_undone_in_silence(self, tmp_path):
        model = load(tmp_path, "rknn-rk3588", {"mean_values": [[0, 0, 0]], "std_values": [[255, 255, 255]]})
        with pytest.raises(BuildError, match=r"pixels from -54\d"):
            snr_db(model, "fixed")

    def test_a_register_that_overflows_fails_the_build(self, tmp_path):
        node = helper.make_node("Conv", ["x", "w"], ["y"], strides=[50])
        weights = {"w": RANDOM.normal(0, 0.1, (16, 1, 100)).astype(np.float32)}
        strided = projects.assemble([node], {"x": [1, 1, 2000]}, {"y": [1, 16, 39]}, weights)
        samples = {"x": RANDOM.uniform(-1, 1, (2, 1, 1, 2000)).astype(np.float32)}
        with pytest.raises(BuildError, match="REGTASK: The bit width"):
            load(tmp_path, "rknn-rk3588", model=strided, samples=samples).run("fixed", samples)

    def test_its_errors_have_no_colour(self, tmp_path):
        with pytest.raises(BuildError, match="quantized_dtype") as raised:
            snr_db(load(tmp_path, "rknn-rk3588", {"quantized_dtype": "w1a1"}), "fixed")
        assert "\x1b" not in str(raised.value)


@pytest.mark.toolchain("nncase")
class TestNncase:
    CAMERA = {
        "preprocess": True,
        "input_type": "uint8",
        "input_shape": [1, 12, 16, 3],
        "input_range": [0, 1],
        "input_layout": "NHWC",
        "output_layout": "NHWC",
        "swapRB": True,
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }

    def test_it_takes_a_cameras_frame(self, tmp_path):
        assert snr_db(load(tmp_path, "nncase-k230", self.CAMERA), "csim") > 30

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({"use_mse_quant_w": True}, SettingsError, "no option 'use_mse_quant_w'"),
            ({"mean": [1, 1, 1]}, BuildError, "only with preprocess = true"),
            (CAMERA | {"input_shape": [1, 24, 32, 3]}, BuildError, r"model's own, \[1, 12, 16, 3\]"),
        ],
    )
    def test_an_option_that_cannot_take_effect_is_refused(self, tmp_path, options, error, message):
        with pytest.raises(error, match=message):
            snr_db(load(tmp_path, "nncase-k230", options), "csim")


@pytest.mark.toolchain("tpu-mlir")
@pytest.mark.parametrize(
    ("processor", "options", "resize"),
    [
        ("cv181x", {"quant_output": True}, {}),
        ("bm1684x", {"customization_format": "BGR_PACKED"}, {"resize_dims": [15, 20]}),
    ],
)
def test_tpu_mlir_takes_a_cameras_frame(tmp_path, processor, options, resize):
    transform = {"mean": MEAN, "scale": [1 / std for std in STD], "pixel_format": "rgb", **resize}
    options = {"fuse_preprocess": True, "transform": transform, "calibration": {"tune_num": 0}, **options}
    model = load(tmp_path, f"tpu-mlir-{processor}", options, calibration_method="minmax")
    assert snr_db(model, "fixed") > 25
    np.testing.assert_array_equal(*(model.run(stage, IMAGENET).floats["y"] for stage in ("fixed", "csim")))
    assert model.build.counters["compiled_bytes"] < 100_000
    # KL, the tool's default, would end the input's range elsewhere than at its greatest value.
    table = (model.build.artifacts["compiled"].parent / "table.txt").read_text()
    threshold = next(float(line.split()[1]) for line in table.splitlines() if line.startswith("x "))
    assert threshold == pytest.approx(np.abs(IMAGENET["x"]).max(), rel=1e-5)


@pytest.mark.toolchain("tpu-mlir")
def test_tpu_mlir_refuses_to_calibrate_a_float_build(tmp_path):
    options = {"quantize": "BF16", "calibration": {"input_num": 2}}
    with pytest.raises(BuildError, match="leaves `calibration` unread"):
        load(tmp_path, "tpu-mlir-cv181x", options).run("fixed", IMAGENET)


@pytest.mark.toolchain("qnn")
class TestQnn:
    def test_each_architecture_gets_its_own_binary(self, tmp_path):
        from regression.toolchains.vendors import QNN

        models = [load(tmp_path, f"qnn-{target}") for target in QNN.targets]
        assert all(snr_db(model, "csim") > 30 for model in models)
        assert len({model.build.artifacts["compiled"].read_bytes() for model in models}) == len(models)

    def test_sixteen_bits_are_closer(self, tmp_path):
        narrow, wide = (
            load(tmp_path, "qnn-htp-v75", {"activation_type": kind}) for kind in ("QUInt8", "QUInt16")
        )
        assert snr_db(wide, "csim") > snr_db(narrow, "csim") + 5

    def test_an_operator_left_on_the_cpu_is_named(self, project):
        model = network(helper.make_node("Sinh", ["y"], ["z"], "stray"), output="z")
        folder = project.case(text='platforms = ["qnn-htp-v75"]\nallow_cpu_nodes = false', model=model)
        np.savez(folder / "inputs.npz", x=IMAGENET["x"] / 4)
        project.run().assert_outcomes(failed=1)
        assert project.entry()["cpu_nodes"] == ["stray"]
        assert project.failures().split()[-1] == "stray"
        assert not project.failed_boundaries()


def dense(dtype="int8", size=5):
    from tests.support.tflite import FileBuilder

    file = FileBuilder(dtype)
    tensor = file.input(1, 64, name="x")
    for name, shape in (("hidden", (32, 64)), ("y", (size, 32))):
        weights = file.weights(tensor, shape, per_channel=False)
        output = file.output(1, shape[0], name=name)
        tensor = file.operator("FULLY_CONNECTED", [tensor, *weights], output, "FullyConnected")
    return file


@pytest.mark.toolchain("tflite-micro")
@pytest.mark.parametrize("is_sound", [True, False])
def test_tflite_micro_follows_a_files_memory_plan_and_still_shows_layers(tmp_path, is_sound):
    from ai_edge_litert import schema_py_generated as schema

    file = dense()
    offsets = {"x": 0, "hidden": 64 if is_sound else 0, "y": 128}
    plan = [0, 0, len(file.main.tensors), *(offsets.get(tensor.name, -1) for tensor in file.main.tensors)]
    buffer, entry = schema.BufferT(), schema.MetadataT()
    buffer.data = np.array(plan, "<i4").view(np.uint8)
    entry.name, entry.buffer = "OfflineMemoryAllocation", len(file.model.buffers)
    file.model.buffers.append(buffer)
    file.model.metadata = [entry]
    model, samples = (
        regression.load(file.save(tmp_path / "m.tflite"), platform="tflite-micro"),
        file.samples(2),
    )
    ours, theirs = (model.run(stage, samples, 2).fixed for stage in ("fixed", "csim"))
    np.testing.assert_array_equal(theirs["hidden"], ours["hidden"])
    assert np.array_equal(theirs["y"], ours["y"]) == is_sound


def unsigned_ports(folder):
    from tests.support.tflite import FileBuilder

    file = FileBuilder()
    x = file.input(1, 64, name="x", dtype="uint8", parameters=(0.03, 131))
    signed = file.operator("QUANTIZE", [x], file.output(1, 64, parameters=(0.03, 3)))
    weights = file.weights(signed, (16, 64), per_channel=False)
    output = file.output(1, 16, parameters=(0.03, -5))
    file.operator("FULLY_CONNECTED", [signed, *weights], output, "FullyConnected")
    file.operator("QUANTIZE", [output], file.output(1, 16, name="y", dtype="uint8", parameters=(0.03, 123)))
    return file.save(folder / "m.tflite"), file.samples(4)


@pytest.mark.toolchain("tosa")
def test_tosa_takes_unsigned_ports(tmp_path):
    from tests.support.tflite import run_micro

    path, samples = unsigned_ports(tmp_path)
    found = regression.load(path, platform="tosa").run("csim", samples).fixed["y"]
    np.testing.assert_array_equal(found, run_micro(path, samples)["y"], strict=True)


@pytest.mark.toolchain("xmos")
class TestXmos:
    def test_unsigned_ports_are_refused(self, tmp_path):
        path, samples = unsigned_ports(tmp_path)
        with pytest.raises(BuildError, match="no uint8, which 'x' is"):
            regression.load(path, platform="xmos").run("csim", samples)

    @pytest.mark.parametrize("as_array", [False, True])
    def test_weights_in_a_file_of_their_own_still_count(self, tmp_path, as_array):
        file = dense(size=32)
        path, samples = file.save(tmp_path / "m.tflite"), file.samples(2)
        options = {"weights_file": "flash", "write_weights_as_array": as_array}
        whole, split = (load(tmp_path, "xmos", given, model=path, samples=samples) for given in ({}, options))
        np.testing.assert_equal(split.run("csim", samples).fixed, whole.run("csim", samples).fixed)
        assert split.build.artifacts["weights"].stat().st_size >= 64 * 32 + 32 * 32
        assert split.build.counters["compiled_bytes"] >= whole.build.counters["compiled_bytes"]
