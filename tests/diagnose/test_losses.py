"""Why quantisation cost too much, as a failing case says it."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization

from regression.diagnose.causes import Cause
from tests.support import projects

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 1, (4, 1, 3, 16, 16)).astype(np.float32)
LOSSES = (Cause.RANGE_MISFIT, Cause.OUTLIERS, Cause.ONE_WEIGHT_SCALE)
STAGES = ["float", "fixed"]


def weights(*shape, gain=1.0):
    return (RANDOM.normal(size=shape) * gain / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def node(op, inputs, name, **attributes):
    return helper.make_node(op, inputs, ["y" if name == "head" else f"{name}_out"], name, **attributes)


def network(nodes, arrays):
    return projects.assemble(nodes, {"x": [1, 3, 16, 16]}, {"y": [1, 4, 16, 16]}, arrays)


def separable(loud_channel=1):
    stem, depthwise = weights(16, 3, 1, 1), weights(16, 1, 3, 3)
    stem[0], depthwise[0] = 0, depthwise[0] * loud_channel
    nodes = [
        node("Conv", ["x", "w1"], "stem"),
        node("Conv", ["stem_out", "w2"], "depthwise", group=16, pads=[1] * 4),
        node("Conv", ["depthwise_out", "w3"], "head"),
    ]
    return network(nodes, {"w1": stem, "w2": depthwise, "w3": weights(4, 16, 1, 1)})


def failure(project, model, text="", calibration=None, inputs=X, stages=STAGES):
    text = text if calibration is None else f'calibration = "calibration.npz"\n{text}'
    folder = project.case(model=model, text=text, stages=stages)
    np.savez(folder / "inputs.npz", x=inputs)
    np.savez(folder / "calibration.npz", x=X if calibration is None else calibration)
    project.run().assert_outcomes(failed=1)
    return project.failures()


def with_outlier():
    samples = X.copy()
    samples[3, 0, 0, 0, 0] = 300
    return samples


@pytest.mark.parametrize(
    ("calibration", "cause", "cure"),
    [
        (X / 10, Cause.RANGE_MISFIT, "samples like the `inputs`"),
        (X * 255, Cause.RANGE_MISFIT, "samples like the `inputs`"),
        (with_outlier(), Cause.OUTLIERS, 'calibration_method = "percentile"'),
    ],
    ids=["too narrow", "too wide", "an outlier"],
)
def test_calibration_that_does_not_fit_is_named_before_the_layers(project, calibration, cause, cure):
    text = failure(project, separable(), calibration=calibration).partition("Layers that cost")[0]
    assert [named for named in LOSSES if named in text] == [cause]
    assert "'x'" in text
    assert cure in text


def spiked():
    spike = np.zeros((1, 8, 16, 16), np.float32)
    spike[0, 0, 0, 0] = 400
    nodes = [
        node("Conv", ["x", "w1"], "stem"),
        node("Add", ["stem_out", "spike"], "spiked"),
        node("Conv", ["spiked_out", "w2"], "head"),
    ]
    arrays = {"w1": weights(8, 3, 1, 1), "spike": spike, "w2": weights(4, 8, 1, 1)}
    arrays["w2"][:, 0] = 0
    return network(nodes, arrays)


def test_an_outlier_inside_the_model_is_named_at_its_tensor(project):
    text = failure(project, spiked())
    assert [named for named in LOSSES if named in text] == [Cause.OUTLIERS]
    assert "The range of 'spiked_out'" in text
    assert f"Cause: {Cause.OUTLIERS}." in (project.path / "reports/summary.md").read_text()


def test_plain_noise_gets_no_cause_and_is_sent_to_tune(project):
    text = failure(project, separable(), "[tolerance.fixed]\nmin_snr_db = 70")
    assert "Cause:" not in text
    assert "`regression tune`" in text


def per_tensor(project, model, calibration=X):
    onnx.save(model, project.path / "float.onnx")
    samples = iter({"x": sample} for sample in calibration)
    reader = type(
        "Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(samples, None)}
    )
    quantization.quantize_static("float.onnx", "int8.onnx", reader(), per_channel=False)
    return onnx.load("int8.onnx")


def test_a_quantised_file_is_told_to_scale_by_channel_and_gets_no_advice_that_cannot_apply(project):
    text = failure(
        project, per_tensor(project, separable(loud_channel=200)), 'float_model = "../../float.onnx"'
    )
    assert [named for named in LOSSES if named in text] == [Cause.ONE_WEIGHT_SCALE]
    assert "'depthwise' has one scale" in text
    assert not any(words in text for words in ("alibrat", "force_", "regression tune", "16 bits"))


def test_a_nan_is_traced_to_its_node_in_a_late_sample(project):
    nodes = [node("Sqrt", ["x"], "root"), node("Conv", ["root_out", "w"], "head")]
    inputs = X.copy()
    inputs[3, 0, 0, 0, 0] = -1
    text = failure(project, network(nodes, {"w": weights(4, 3, 1, 1)}), calibration=X, inputs=inputs)
    assert "It starts at 'root' (Sqrt), in sample 3." in text
    assert project.entry()["divergences"][0]["cause"] == Cause.NOT_FINITE


ADAPTER = """
import numpy as np, onnx
from onnx.reference import ReferenceEvaluator

LAYERS = ["fixed"]

def build(job):
    return {}

def fixed(job, samples):
    for sample in samples:
        model = onnx.load(job.model)
        tensors = {one.name: onnx.numpy_helper.to_array(one) for one in model.graph.initializer} | sample
        made = {}
        for node in model.graph.node:
            (values,) = ReferenceEvaluator(node).run(None, {name: tensors[name] for name in node.input})
            tensors[node.output[0]] = values = computed(node.name, values)
            made[node.output[0]] = shown(node.name, values)
        yield made

def shown(name, values):
    return values
"""
OWN_CHIP = 'platforms = ["mine"]\n[chips.mine]\ntoolchain = "../../adapter.py"'


@pytest.mark.parametrize("layers", ['["fixed"]', "[]"])
def test_a_float16_overflow_is_traced_to_its_node(project, layers):
    half = "def computed(name, values):\n    return values.astype('f2').astype('f4')\n"
    project.write("adapter.py", f"{ADAPTER}{half}LAYERS = {layers}")
    nodes = [
        node("Conv", ["x", "w1"], "left"),
        node("Mul", ["left_out", "left_out"], "gate"),
        node("Conv", ["gate_out", "w2"], "head"),
    ]
    arrays = {"w1": weights(8, 3, 1, 1, gain=400), "w2": weights(4, 8, 1, 1, gain=1e-3)}
    failure(project, network(nodes, arrays), OWN_CHIP)
    (found,) = project.entry()["divergences"]
    assert (found["node"], found["cause"]) == ("gate", Cause.HALF_OVERFLOW)


@pytest.mark.parametrize(
    "dumped", ["values.transpose(0, 2, 3, 1).reshape(values.shape)", "values[..., ::-1]"]
)
def test_a_vendors_layers_are_ranked_by_what_each_adds_and_only_if_they_are_pairs(project, dumped):
    project.write(
        "adapter.py",
        f"""{ADAPTER}
def computed(name, values):
    noise = np.random.default_rng(len(name)).normal(size=values.shape) * values.std()
    return (values + noise * {{"lossy": 0.25, "head": 0.1}}.get(name, 0)).astype("f4")

def shown(name, values):
    return {dumped} if name == "moved" else values
""",
    )
    nodes = [
        node("Conv", ["x", "w1"], "lossy"),
        node("Transpose", ["lossy_out"], "moved", perm=[0, 1, 3, 2]),
        node("Conv", ["moved_out", "w2"], "head"),
    ]
    first = weights(8, 3, 1, 1)
    model = network(nodes, {"w1": first, "w2": weights(4, 8, 1, 1)})
    failure(project, model, OWN_CHIP, inputs=X - 0.5)
    layers = {layer["node"]: layer for layer in project.entry()["layers"]}
    assert layers["lossy"]["added_snr_db"] < layers["head"]["added_snr_db"]
    if "transpose" in dumped:
        assert layers["moved"]["added_snr_db"] > 60
    else:
        assert "snr_db" not in layers["moved"]


def test_quiet_first_samples_are_not_taken_for_a_range_that_does_not_fit(project):
    inputs = X.copy()
    inputs[:2] /= 300
    text = failure(project, separable(), "[tolerance.fixed]\nmin_snr_db = 70", inputs, inputs)
    assert not any(cause in text for cause in LOSSES)
    assert "far weaker than the others" in text


def test_pruned_channels_are_not_taken_for_starved_ones(project):
    pruned = weights(8, 3, 3, 3)
    pruned[:4] = 0
    nodes = [node("Conv", ["x", "w1"], "stem", pads=[1] * 4), node("Conv", ["stem_out", "w2"], "head")]
    model = network(nodes, {"w1": pruned, "w2": weights(4, 8, 1, 1)})
    flat = np.stack([np.zeros_like(X[0]), np.ones_like(X[0])])
    text = failure(
        project,
        per_tensor(project, model, flat),
        'float_model = "../../float.onnx"\ntolerance.fixed.min_snr_db = 40',
    )
    assert Cause.ONE_WEIGHT_SCALE not in text
    assert min(layer.get("isolated_snr_db") or 99 for layer in project.entry()["layers"]) < 30


def test_the_peaks_of_a_reshaped_softmax_are_no_outliers(project):
    nodes = [
        node("Conv", ["x", "w"], "stem", pads=[1] * 4),
        node("Reshape", ["stem_out", "flat"], "flat"),
        node("Softmax", ["flat_out"], "scores"),
        node("Reshape", ["scores_out", "shape"], "head"),
    ]
    arrays = {"w": weights(4, 3, 3, 3, gain=12), "flat": np.array([1, -1]), "shape": np.array([1, 4, 16, 16])}
    text = failure(project, network(nodes, arrays), "[tolerance.fixed]\nmin_snr_db = 70")
    assert "Cause:" not in text


@pytest.mark.parametrize(("computed", "is_named"), [("noisy", False), ("rounded", True)])
def test_a_vendor_that_states_no_scales_must_show_8_bits_to_be_blamed_for_them(project, computed, is_named):
    project.write(
        "adapter.py",
        f"""{ADAPTER}
def noisy(name, values):
    return values * np.random.default_rng(0).uniform(0, 2, values.shape).astype("f4")

def rounded(name, values):
    step = np.ptp(values) / 254
    return np.rint(values / step) * step

computed = {computed}
""",
    )
    assert (Cause.OUTLIERS in failure(project, spiked(), OWN_CHIP)) is is_named
