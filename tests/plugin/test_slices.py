"""A quiet part of a loud output."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from regression.cli import main
from tests.support.projects import assemble, samples

TWO = ["float", "fixed"]
RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.normal(0, 1, (4, size)).astype("f4") for name, size in (("a", 4), ("b", 6))}


def head(gain, *, transposed=False):
    """Four boxes and six scores."""
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["boxes"]),
        helper.make_node("MatMul", ["x", "b"], ["logits"]),
        helper.make_node("Sigmoid", ["logits"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["all"], "join", axis=1),
        helper.make_node("Transpose" if transposed else "Identity", ["all"], ["y"]),
    ]
    arrays = WEIGHTS | {"a": WEIGHTS["a"] * gain}
    return assemble(nodes, {"x": [1, 4]}, {"y": [10, 1] if transposed else [1, 10]}, arrays)


@pytest.mark.parametrize(("transposed", "key"), [(False, "y[:, 4:10]"), (True, "y[4:10]")])
def test_a_lost_slice_is_named_with_its_join_and_a_limit_holds_it(project, transposed, key):
    project.case(model=head(300, transposed=transposed), stages=TWO)
    assert project.run().ret == 1
    assert all(
        words in project.failures() for words in ("6 of the 10", "all 0", "'join' joins 'scores'", key)
    )
    limit = f"[tolerance.fixed.outputs.'{key}']\nmin_snr_db = 15"
    lenient = limit.replace("min_snr_db = 15", "atol = 1")
    project.case(text=lenient, model=head(300, transposed=transposed), stages=TWO)
    assert project.run().ret == 0
    for gain, status in ((1, 0), (300, 1)):
        project.case(text=limit, model=head(gain, transposed=transposed), stages=TWO)
        assert project.run().ret == status
        assert not project.entry()["warnings"]
    assert f"output {key!r}: SNR is 0.00 dB" in project.failures()


def test_quiet_channels_of_one_layer_fail_and_classes_that_never_win_do_not(project):
    weights = np.hstack([WEIGHTS["a"] * 500, WEIGHTS["b"] / 10])
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    project.case("layer", model=assemble(nodes, {"x": [1, 4]}, {"y": [1, 10]}, {"w": weights}), stages=TWO)
    nodes = [helper.make_node("Gemm", ["x", "b", "c"], ["z"]), helper.make_node("Softmax", ["z"], ["y"])]
    arrays = {"b": WEIGHTS["b"], "c": np.float32([0, 0, -12, -12, -12, -12])}
    project.case("softmax", model=assemble(nodes, {"x": [1, 4]}, {"y": [1, 6]}, arrays), stages=TWO)
    project.run()
    assert [entry["outcome"] for entry in project.entries()] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("key", "status"),
    [
        ("y[..., :4]", 0),
        ("y[0, 3]", 0),
        ("y[:, -1]", 1),
        ("y[..., 1::4]", 1),
        ("y[:, 4:4]", 2),
        ("y[:, 4:11]", 2),
        ("y[:, 10]", 2),
        ("y[:, :, 4:]", 2),
        ("y[scores]", 2),
        ("z[0]", 2),
    ],
)
def test_slices_are_written_as_in_numpy(project, key, status):
    limits = f'[tolerance.fixed.outputs."y[0, 4:]"]\natol = 1\n[tolerance.fixed.outputs."{key}"]\nrtol = 0.9'
    folder = project.case(text=limits, model=head(300), stages=TWO)
    assert main(["check", str(folder)]) == status


def test_scattered_slices_of_one_sample_each_fail_when_a_join_explains_them(project):
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["boxes"]),
        helper.make_node("MatMul", ["x", "b"], ["logits"]),
        helper.make_node("Sigmoid", ["logits"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["rows"], "join", axis=0),
        helper.make_node("Transpose", ["rows"], ["pairs"]),
        helper.make_node("Flatten", ["pairs"], ["y"], axis=0),
    ]
    arrays = {name: RANDOM.normal(0, gain, (4, 12)).astype("f4") for name, gain in (("a", 300), ("b", 1))}
    model = assemble(nodes, {"x": [1, 4]}, {"y": [1, 24]}, arrays)
    project.case(text="[samples]\nfixed = 1", model=model, stages=TWO)
    assert project.run().ret == 1
    assert "'join' joins 'scores'" in project.failures()


@pytest.mark.parametrize(("is_sound", "status"), [(False, 1), (True, 0)])
def test_a_quantised_file_fails_if_a_whole_input_of_its_join_is_lost(project, is_sound, status):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter({"x": each} for each in samples()["x"])

        def get_next(self):
            return next(self.batches, None)

    model = head(300)
    if is_sound:  # Its boxes are as small as its scores, and no sample has the last seven classes.
        nodes = [
            helper.make_node("MatMul", ["x", "a"], ["boxes"]),
            helper.make_node("Gemm", ["x", "b", "c"], ["logits"]),
            helper.make_node("Sigmoid", ["logits"], ["scores"]),
            helper.make_node("Concat", ["boxes", "scores"], ["y"], "join", axis=1),
        ]
        arrays = {"a": WEIGHTS["a"], "b": np.tile(WEIGHTS["b"], 2), "c": np.float32([0] * 5 + [-20] * 7)}
        model = assemble(nodes, {"x": [1, 4]}, {"y": [1, 16]}, arrays)
    path = project.case(model=model, stages=TWO) / "model.onnx"
    quantization.quantize_static(path, path, Reader(), extra_options={"ForceQuantizeNoInputCheck": True})
    assert project.run().ret == status
    (text,) = project.entry()["failures" if status else "warnings"]
    assert ("may have wiped out 6 of the 10" if status else "may have wiped out 7 of the 16") in text
    assert "'join'" in text


def test_one_lost_score_in_a_few_samples_fails(project):
    model = head(300)
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(WEIGHTS["b"][:, :1], "b"))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 5
    project.case(model=model, stages=TWO)
    assert project.run().ret == 1
    assert "'join' joins 'scores'" in project.failures()


@pytest.mark.parametrize(("gain", "status"), [(1, 0), (0.01, 1)])
def test_of_many_logits_on_like_samples_only_one_on_a_smaller_scale_fails(project, gain, status):
    weights, offsets = np.full((4, 100), 0.02, "f4"), np.linspace(-20, 20, 100, dtype="f4")
    weights[:, 50] *= gain
    offsets[50] = 0
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["y"])]
    model = assemble(nodes, {"x": [1, 4]}, {"y": [1, 100]}, {"w": weights, "b": offsets})
    folder = project.case(model=model, stages=TWO)
    np.savez(folder / "inputs.npz", x=np.random.default_rng(0).normal(size=(16, 1, 4)).astype("f4"))
    assert project.run().ret == status
    assert ("wipes out 1 of the 100" in project.failures()) == bool(status)


def test_add_refuses_a_lost_slice(project, capsys):
    folder = project.case("source", model=head(300))
    files = [str(folder / "model.onnx"), "--inputs", str(folder / "inputs.npz")]
    assert main(["add", *files, "--name", "new", "--stages", "float,fixed"]) == 1
    assert "wipes out 6 of the 10" in capsys.readouterr().out
    assert not (project.path / "cases/new").exists()
