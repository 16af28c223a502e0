"""A stage that shows only outputs is made to show more by cutting the model."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import regression
from regression.cli import main
from regression.diagnose.causes import Cause
from regression.diagnose.cutting.cuts import Budget
from regression.graph import ops
from regression.graph.ops.execute import execute
from regression.graph.segments import segments
from regression.model import cutting
from regression.samples import SampleSet, spool
from tests.diagnose import black_box
from tests.support import projects
from tests.support.faulty_device import explain

HEAD = 'inputs = "inputs.npz"\ngolden = false\n'


def tflite_case(project, text="", hook=None):
    head = f'model = "model.tflite"\n{HEAD}stages = ["fixed", "hardware"]\n'
    folder = project.write("cases/net/case.toml", head + text).parent
    np.savez(folder / "inputs.npz", **black_box.save_tflite(folder / "model.tflite")[1])
    if hook is not None:
        project.hooks(f"""
            from tests.diagnose import black_box
            def pytest_regression_infer(stage, model, inputs):
                return black_box.infer(model, inputs, {hook}) if stage == "hardware" else None
        """)
    return folder


def first_divergence(project):
    project.run().assert_outcomes(failed=1)
    assert "stopped:" not in project.failures()
    return project.entry()["divergences"][0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("stem:weights", Cause.UNKNOWN),
        ("mix:weights", Cause.UNKNOWN),
        ("head:weights", Cause.UNKNOWN),
        ("depthwise:bias", Cause.MISSING_BIAS),
        ("sum:relu", Cause.ATTRIBUTE),
    ],
)
def test_the_wrong_operator_is_found_and_saved_as_a_file_of_its_own(project, fault, cause):
    tflite_case(project, hook=repr(fault))
    found, node = first_divergence(project), fault.partition(":")[0]
    assert (found["node"], found["cause"], "suspects" in found) == (node, cause, False)
    if node in ("stem", "mix"):
        assert "It explains all of the difference" in project.failures()
    folder = project.path / "reports" / found["reproducer"]
    assert len(black_box.parsed(folder / "node.tflite").subgraphs[0].operators) == 1
    # With LiteRT alone, the file gives the expected codes, and with the fault the device's.
    ports = regression.load(folder / "node.tflite").inputs.names
    samples = [np.load(folder / "samples.npz")[name] for name in ports]
    for side, planted in (("expected", ""), ("actual", fault)):
        codes = black_box.run(black_box.compiled(folder / "node.tflite", planted), samples)
        np.testing.assert_array_equal(codes, np.load(folder / f"{side}.npz")[node])
    assert main(["check", str(folder)]) == 1


def test_a_fault_that_needs_fusion_is_said_to_vanish(project):
    tflite_case(project, hook="'mix:weights:fused'")
    found = first_divergence(project)
    assert (found["node"], found["suspects"]) == ("depthwise to mix", ["depthwise", "mix"])
    assert "the fault vanishes when that node runs alone" in project.failures()
    assert "First diverging node" not in project.failures()


def test_a_reason_that_is_cut_short_keeps_no_part_of_a_secret(project, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "hunter2" * 40)
    tflite_case(project)
    project.hooks("""
        import os
        from tests.diagnose import black_box

        def pytest_regression_infer(stage, model, inputs):
            if stage == "hardware" and model.outputs[0].name != "head":
                raise OSError(f"refused {os.environ['LAB_TOKEN']}")
            return black_box.infer(model, inputs, "mix:weights") if stage == "hardware" else None
    """)
    first_divergence(project)
    assert "refused ${LAB_TOKEN}" in project.failures()


def test_a_fault_that_no_rebuild_has_is_said_to_vanish(project):
    tflite_case(project, hook="'mix:weights' if model.path.parent == model.base else ''")
    assert first_divergence(project)["suspects"] == ["x", *black_box.LAYERS]
    assert "The fault vanishes when the model is cut" in project.failures()


@pytest.mark.parametrize(
    ("builds", "suspects"), [(0, ["x", *black_box.LAYERS]), (1, ["x", "stem", "depthwise", "mix"])]
)
def test_a_spent_budget_leaves_the_range_that_was_reached(project, builds, suspects):
    tflite_case(project, f"bisect_builds = {builds}\n", "'depthwise:weights'")
    assert first_divergence(project)["suspects"] == suspects
    assert ("`bisect_builds`" in project.failures()) == bool(builds)


def test_no_cut_is_built_after_the_time_is_spent(project):
    tflite_case(project, "bisect_seconds = 1e-9\n", "'depthwise:weights'")
    assert first_divergence(project)["node"] == "x to head"
    assert "`bisect_seconds`" in project.failures()


def test_a_hook_that_runs_a_fixed_file_gets_the_whole_range(project):
    tflite_case(project, hook="'mix:weights', path=model.resolve('model.tflite')")
    assert first_divergence(project)["suspects"] == ["x", *black_box.LAYERS]
    assert "or in how 'x' is fed" in project.failures()


@pytest.mark.parametrize(
    "glue",
    [
        "feed=lambda x: np.roll(x, 1, axis=2)",
        "read=lambda y: y ^ 1",
        "read=lambda y: y ^ (np.arange(y[0].size) == 2).reshape(y[0].shape)",
    ],
)
def test_glue_that_spoils_every_cut_is_not_laid_to_the_first_node(project, glue):
    tflite_case(project, hook=glue)
    found = first_divergence(project)
    assert (found["node"], found["causes"]) == ("x to head", [])
    assert "Check how inputs are fed" in project.failures()


def test_a_mild_gain_that_spoils_every_cut_is_named_on_the_first_node(project):
    tflite_case(project, hook="feed=lambda x: x * 0.7137 if x.dtype.kind == 'f' else x // 2")
    found = first_divergence(project)
    assert (found["tensor"], found["cause"]) == ("x", Cause.INPUT_SCALED)
    assert "x * 0.71" in found["pattern"]


@pytest.mark.parametrize(
    ("fault", "feed", "node"), [("", "each[:, :, ::-1]", "x to stem"), ("stem:weights", "each", "stem")]
)
def test_a_dump_without_the_input_blames_the_first_node_only_if_another_is_fed_rightly(
    project, fault, feed, node
):
    tflite_case(project)
    project.hooks(f"""
        from tests.diagnose import black_box
        from tests.support.tflite import run_litert

        def pytest_regression_infer(stage, model, inputs):
            if stage == "hardware":
                path = model.workdir / "device.tflite"
                path.write_bytes(black_box.compiled(model.path, {fault!r}))
                codes = {{name: {feed} for name, each in model.quantize_inputs(inputs).items()}}
                return regression.Result(fixed=run_litert(path, codes))
    """)
    assert first_divergence(project)["node"] == node


@pytest.mark.slow
def test_a_command_with_a_build_step_is_bisected_and_its_reproducer_builds_again(project, tmp_path):
    folder = tflite_case(
        project,
        """
        samples.hardware = 1
        layer_samples = 1
        [backends.hardware]
        use = "command"
        emulated = true
        build.command = ["{{ python }}", "{{ case }}/tool.py", "build", "{{ model }}", "net.bin", "sum:relu"]
        command = ["{{ python }}", "{{ case }}/tool.py", "run", "{{ build }}/net.bin"]
        """,
    )
    shutil.copy(black_box.__file__, folder / "tool.py")
    found = first_divergence(project)
    assert found["node"] == "sum"
    moved = shutil.move(project.path / "reports" / found["reproducer"], tmp_path / "copy")
    assert main(["check", str(moved / "live.toml"), "--report", str(tmp_path / "again")]) == 1
    [entry] = json.loads((tmp_path / "again" / "results.json").read_text())["cases"]
    assert entry["divergences"][0]["node"] == "sum"


def square_network():
    """Every tensor has one shape, so a fixed artifact's output fits any cut."""
    random, names = np.random.default_rng(0), ["x", "a", "b", "c", "y"]
    arrays = {f"w{n}": np.linalg.qr(random.normal(size=(4, 4)))[0].astype("f4") for n in range(4)}
    nodes = [helper.make_node("MatMul", [names[n], f"w{n}"], [names[n + 1]], name=f"n{n}") for n in range(4)]
    return projects.assemble(nodes, {"x": [1, 4]}, {"y": [1, 4]}, arrays)


QUANTISING_TOOLCHAIN = """
    import onnx, onnxruntime

    def pytest_regression_build(model):
        return regression.Build(toolchain="theirs")

    def pytest_regression_infer(stage, model, inputs):
        if stage == "float":
            return None
        file = onnx.load({path})
        for constant in file.graph.initializer:
            if constant.name == "w2" and stage == "hardware":
                constant.raw_data = onnx.numpy_helper.to_array(constant).T.tobytes()
        session = onnxruntime.InferenceSession(file.SerializeToString())
        [samples], [port] = inputs.values(), session.get_inputs()
        real = np.stack([session.run(None, {{port.name: each}})[0] for each in samples])
        name, scale = model.outputs[0].name, {scale}
        codes = np.rint(real / scale).astype("i2")
        return regression.Result(fixed={{name: codes}}, quantization={{name: scale}})
"""


@pytest.mark.parametrize("reference", ["float", "fixed"])
def test_a_toolchain_that_quantises_a_float_file_is_bisected(project, monkeypatch, reference):
    monkeypatch.setattr(spool, "_IN_MEMORY_BYTES", 0)
    stacked, stack = [], SampleSet.__getitem__
    monkeypatch.setattr(SampleSet, "__getitem__", lambda *call: stacked.append(call[1]) or stack(*call))
    project.hooks(QUANTISING_TOOLCHAIN.format(path="model.path", scale=0.01))
    if reference == "float":
        project.write("cases/conftest.py", NO_FIXED_STAGE)
    project.case(model=square_network(), stages=[reference, "hardware"])
    found = first_divergence(project)
    assert (found["node"], found["op"], stacked) == ("n2", "MatMul", [])
    folder = project.path / "reports" / found["reproducer"]
    assert [node.name for node in onnx.load(folder / "node.onnx").graph.node] == ["n2"]
    floats = regression.load(project.path / "cases/net/model.onnx").run("float", projects.samples(), 2).floats
    np.testing.assert_allclose(np.load(folder / "calibration.npz")["b"], floats["b"], atol=1e-6)


def test_a_gain_on_the_first_weights_is_not_taken_for_one_on_the_input(project):
    source = QUANTISING_TOOLCHAIN.format(path="model.path", scale=0.01).replace('"w2"', '"w0"')
    project.hooks(source.replace(".T.tobytes()", ".__mul__(1.5).tobytes()"))
    model = square_network()
    model.graph.node[1].CopyFrom(helper.make_node("Tanh", ["a"], ["b"], name="n1"))
    project.case(model=model, stages=["fixed", "hardware"])
    assert first_divergence(project)["node"] == "n0"


NO_FIXED_STAGE = """
    import regression

    def pytest_regression_infer(stage):
        if stage == "fixed":
            raise regression.NotApplicableError("it has no such stage")
"""


@pytest.mark.parametrize("reference", ["float", "fixed"])
def test_a_fixed_artifact_whose_output_fits_every_cut_is_noticed(project, reference):
    project.hooks(QUANTISING_TOOLCHAIN.format(path="model.resolve('model.onnx')", scale=0.01))
    if reference == "float":
        project.write("cases/conftest.py", NO_FIXED_STAGE)
    project.case(model=square_network(), stages=[reference, "hardware"])
    assert first_divergence(project)["suspects"] == ["x", "n0", "n1", "n2", "n3"]
    assert "gives the whole model's output for a cut one" in project.failures()


def test_a_cut_that_is_calibrated_otherwise_is_reported(project):
    source = QUANTISING_TOOLCHAIN.format(path="model.path", scale="0.01 * (1 + (len(file.graph.node) == 1))")
    project.hooks(source.replace('toolchain="theirs"', 'quantization=dict.fromkeys("abc", 0.01)'))
    project.case(model=square_network(), stages=["fixed", "hardware"])
    assert first_divergence(project)["node"] == "n2"
    assert "the scale of 'c' went from 0.01 (zero point 0) to 0.02" in project.failures()


@pytest.mark.parametrize(
    "file",
    ["mlperf_resnet8/model_qdq.onnx", "mlperf_kws/model_int8.tflite", "mnist_external_data/model.onnx"],
)
@pytest.mark.slow
def test_each_node_of_a_real_model_computes_alone_what_it_does_in_the_whole(shared_models, tmp_path, file):
    path = shared_models / file
    inputs = {name: each[:2] for name, each in np.load(path.parent / "inputs.npz").items()}
    model = regression.load(path)
    inputs = dict(zip(model.inputs.names, inputs.values(), strict=True))
    stage = "fixed" if model.description.quantized else "float"
    whole, cutter = model.run(stage, inputs, 2).floats, cutting.cutter(model)
    names = [name for node in model.source_graph.nodes for name in node.outputs if name in whole]
    for number, name in enumerate(names):
        cut = tmp_path / f"{number}{path.suffix}"
        fed = cutter.write(cut, name, names)
        if path.suffix == ".onnx":
            onnx.checker.check_model(cut)
            onnxruntime.InferenceSession(cut)
        alone = model.derived(cut, {}).run(stage, {port: whole[source] for port, source in fed.items()})
        np.testing.assert_allclose(alone.floats[name], whole[name], rtol=1e-5, atol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.toolchain("xmos")
def test_xmos_is_traced_to_the_first_convolution_of_resnet8(shared_models, tmp_path):
    home = shared_models / "mlperf_resnet8"
    arguments = [home / "model_int8.tflite", "--inputs", home / "inputs.npz", "--platform", "xmos"]
    assert main(["check", *map(str, arguments), "--stages", "fixed,csim", "--report", str(tmp_path)]) == 1
    [entry] = json.loads((tmp_path / "results.json").read_text())["cases"]
    found, first = entry["divergences"][0], regression.load(arguments[0]).source_graph.nodes[0]
    assert (found["node"], found["op"]) == (first.name, "CONV_2D")
    assert len(black_box.parsed(tmp_path / found["reproducer"] / "node.tflite").subgraphs[0].operators) == 1


class Spoiler:
    """The integer graph as a black box, in which one node's every third value is wrong."""

    def __init__(self, node):
        self.node = node

    def pytest_regression_infer(self, stage, model, inputs):
        if stage != "hardware":
            return None
        graph = model.graph
        operators = {node: ops.operator(node, graph) for node in graph.nodes if not node.on_host}

        def runner(index, given, trace):
            values = dict(given)
            for node in segments(graph)[index].nodes:
                operands = [values.get(name, [graph.tensors[name].data]) for name in node.inputs]
                result = np.array(operators[node].integer(*map(np.asarray, operands)), order="C")
                result.reshape(len(result), -1)[:, ::3] ^= 9 * (node.name == self.node)
                values[node.outputs[0]] = result
            return values

        codes = model.quantize_inputs(inputs)
        return regression.Result(fixed=execute(graph, codes, runner, 0, model.state, model.streaming))


def locate_each_computing_node(path, inputs, most, **settings):
    calibrated = {"calibration": inputs, **settings}
    nodes = regression.load(path, **calibrated).graph.nodes
    names = [node.name for node in nodes if node.op in ("conv", "dense", "add")]
    for name in names[:: max(len(names) // most, 1)]:
        model = regression.load(path, plugins=[Spoiler(name)], **calibrated)
        found = explain(model, model.interface.prepare(inputs), budget=Budget(12, 600))
        assert found.divergences[0]["node"] == name, found.lines


def test_a_model_whose_state_is_fed_back_is_cut_with_that_state():
    home = Path(__file__).parents[2] / "fixtures" / "digits_stream"
    inputs = {name: each[:6] for name, each in np.load(home / "inputs.npz").items()}
    locate_each_computing_node(home / "model.onnx", inputs, 2, state={"state": "next_state"})


@pytest.mark.slow
@pytest.mark.parametrize("file", ["mlperf_ad/model_qdq.onnx", "mnist_8/model.onnx"])
def test_faults_in_real_onnx_files_are_located(shared_models, file):
    path = shared_models / file
    [samples] = np.load(path.with_name("inputs.npz")).values()
    locate_each_computing_node(path, {regression.load(path).inputs[0].name: samples[:4]}, 2)
