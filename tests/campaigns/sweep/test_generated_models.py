"""The sweep's models are valid, cover what has a reference, and are judged rightly by that reference."""

import numpy as np
import onnx
import pytest

import regression
from regression.campaigns.sweep import models
from regression.campaigns.sweep.steering import Steering
from regression.core.compare import snr_db
from regression.frontends.onnx.operators import MAPPINGS
from regression.frontends.tflite.reader import TRANSLATORS
from tests.support import tflite

# TFLite Micro has no integer kernel for these, so LiteRT is asked.
LITERT_ONLY = {"EXP", "GELU", "LOG", "RELU_0_TO_1", "RELU_N1_TO_1", "TILE"}


def generated(format, count, seed=0, names=()):
    steering = Steering(models.select([format], names), seed, {})
    return [models.make(steering.next()) for _ in range(count)]


def is_beyond_tflite_micro(step):
    """It crashes on the first, and refuses the second."""
    chosen = {name: choice.value for name, choice in step.choices.items()}
    if step.op == "DEPTHWISE_CONV_2D":
        return chosen["no bias"]
    return step.op == "FULLY_CONNECTED" and chosen.get("4-bit weights") and chosen["weight scales"] != "one"


def test_every_operator_with_a_reference_is_generated():
    float_only = {"COS", "NEG", "SIN", "SQRT", "SQUARE"}
    assert set(TRANSLATORS) - set(models.operators("tflite")) == float_only
    in_float_files = {name for name in MAPPINGS if "." not in name and "Linear" not in name}
    no_arithmetic = {"Cast", "CastLike", "Dropout"}
    other_opsets = {"Upsample", "Swish"}
    quantised = {"ConvInteger", "MatMulInteger"}
    assert in_float_files - set(models.operators("onnx")) == no_arithmetic | other_opsets | quantised


@pytest.mark.parametrize("format", models.FORMATS)
def test_the_default_count_reaches_every_operator_and_favours_the_common(format):
    first = [each.recipe.operators[0] for each in generated(format, 200, seed=5)]
    assert set(first) == set(models.operators(format))
    assert max(set(first), key=first.count) in ("Conv", "CONV_2D")


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_a_seed_fixes_the_models_whatever_the_count(format, tmp_path):
    def contents(count, seed):
        return [
            (each.save(tmp_path).read_bytes(), [values.tobytes() for values in each.samples().values()])
            for each in generated(format, count, seed)
        ]

    assert contents(10, 3) == contents(20, 3)[:10]
    assert not any(each in contents(10, 3) for each in contents(4, 4))


@pytest.mark.parametrize(
    ("format", "count"),
    [
        ("tflite", 30),
        *(pytest.param(each, 200, marks=pytest.mark.slow) for each in ("tflite", "tflite-int16")),
    ],
)
def test_the_reference_equals_googles_runtimes_on_them(format, count, tmp_path):
    varied = 0
    for made in generated(format, count, seed=count):
        path, samples, operators = made.save(tmp_path), made.samples(), made.recipe.operators
        model = regression.load(path, state={} if made.recipe.is_sequence else None)
        assert not any(node.on_host for node in model.graph.nodes), operators
        ours = model.run("fixed", samples).fixed
        varied += len(np.unique(ours[model.outputs.names[-1]])) > 2
        if any(map(is_beyond_tflite_micro, made.recipe.steps)):
            continue
        if LITERT_ONLY.isdisjoint(operators):
            expected = tflite.run_micro(path, samples, keep_state=made.recipe.is_sequence)
        elif len(operators) == 1:
            expected = tflite.run_litert(path, samples)
        else:
            continue
        for name in model.outputs.names:
            np.testing.assert_array_equal(ours[name], expected[name], err_msg=str(made.recipe))
    # Outputs that are all clipped would hide any fault.
    assert varied > 0.85 * count


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_onnx_models_pass_the_checker_and_quantise_well(count, tmp_path):
    figures = []
    for made in generated("onnx", count, seed=count):
        path, samples = made.save(tmp_path), made.samples()
        onnx.checker.check_model(path, full_check=True)
        model = regression.load(path, calibration=samples)
        exact, fixed = (model.run(stage, samples).floats for stage in ("float", "fixed"))
        figures += [snr_db(exact[name], fixed[name]) for name in model.outputs.names]
    assert np.percentile(figures, 5, method="lower") > 20
