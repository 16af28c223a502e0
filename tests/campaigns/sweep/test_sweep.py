"""`regression sweep` on chips with planted faults, and on real toolchains."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import tomllib

import numpy as np
import onnx
import pytest

import regression
from regression.cli import main
from tests.support import projects

# A simulator made of the reference, so that no test waits for a compiler. `fault` edits each node.
CHIP = """
import dataclasses, os, signal, time
import regression
from regression.graph import ops
from regression.graph.ops.execute import execute

def changed(node, **attrs):
    return dataclasses.replace(node, attrs=node.attrs | attrs)

def shifted(node, steps):
    low, high = node.attrs["clamp"]
    return changed(node, clamp=[high - steps, high] if steps > 0 else [low, low - steps])

def fault(node, graph):
    print("a chatty simulator")
{fault}
    return node

def pytest_regression_infer(stage, model, inputs, dump_level):
    if stage == "hardware":
        raise regression.NotApplicableError("no board")
    if stage == "csim":
        graph = model.graph
        graph = dataclasses.replace(graph, nodes=tuple(fault(each, graph) for each in graph.nodes))
        return regression.Result(fixed=execute(graph, model.quantize_inputs(inputs), None, dump_level))
"""
LOST_ACTIVATION = 'if node.op == "max_pool": return changed(node, clamp=[-128, 127])'


def chip(fault):
    return CHIP.format(fault=textwrap.indent(textwrap.dedent(fault).strip(), "    "))


@pytest.fixture
def plant(project, monkeypatch):
    """Install a package whose hook has this fault."""

    def install(fault):
        project.write("site/planted.py", chip(fault))
        project.write("site/planted-1.dist-info/METADATA", "Name: planted\nVersion: 1\n")
        project.write("site/planted-1.dist-info/entry_points.txt", "[regression]\nplanted = planted\n")
        monkeypatch.syspath_prepend(project.path / "site")

    return install


@pytest.fixture
def sweep(project):
    def run(line, status=1, report="out"):
        assert main(["sweep", *line.split(), "--report", report]) == status
        return json.loads((project.path / report / "sweep.json").read_text()) if status < 2 else None

    return run


def brief(summary):
    return {(each["op"], each["kind"], each["cause"]) for each in summary["findings"]}


def test_a_fault_is_put_down_to_its_operator_shrunk_and_saved(plant, sweep, project, capsys):
    plant(LOST_ACTIVATION)
    line = "--operators MAX_POOL_2D,ADD,RESHAPE --count 20"
    summary = sweep(f"{line} --jobs 2")
    assert brief(summary) == {("MAX_POOL_2D", "mismatch", "missing clamp")}
    (finding,) = summary["findings"]
    assert finding["max_steps"] > 1
    assert finding["count"] == summary["operators"]["MAX_POOL_2D"]["outcomes"]["larger"] > 1
    assert summary["operators"]["ADD"]["outcomes"]["exact"] > 1
    assert "RELU6" in summary["operators"]["ADD"]["covered"]["activation"]
    assert (summary["models"], summary["chip"]) == (20, None)
    case = project.path / "out" / finding["case"]
    model = regression.load(case / "model.tflite")
    assert (len(model.graph.nodes), model.inputs[0].shape) == (1, (1, 1, 1, 1))
    assert main(["check", str(case)]) == 1
    assert "missing clamp" in capsys.readouterr().out
    assert sweep(f"{line} --jobs 1", report="again") == summary


@pytest.mark.slow
def test_a_mended_fault_leaves_a_passing_case_and_a_clean_report(plant, sweep, project):
    plant(LOST_ACTIVATION)
    (finding,) = sweep("--operators MAX_POOL_2D --count 4 --jobs 1")["findings"]
    plant("pass  # mended")
    check = [sys.executable, "-m", "regression", "check", project.path / "out" / finding["case"]]
    assert subprocess.run(check, env=with_site(project), check=False).returncode == 0
    assert sweep("--operators MAX_POOL_2D --count 4 --jobs 1", 0)["findings"] == []
    assert list((project.path / "out" / "findings").iterdir()) == []


def with_site(project):
    return os.environ | {"PYTHONPATH": str(project.path / "site")}


def test_one_rounding_rule_gives_settings_under_which_nothing_is_found(plant, sweep, project, capsys):
    plant('return ops.with_rounding(node, graph, "truncate") if ops.rounding_key(node, graph) else node')
    line = "--operators CONV_2D,FULLY_CONNECTED,MUL --count 8 --jobs 1"
    summary = sweep(line)
    assert {each["max_steps"] for each in summary["findings"]} == {1}
    assert all("truncation (rounded down)" in each["cause"] for each in summary["findings"])
    assert "explain all" in capsys.readouterr().out
    settings = tomllib.loads(summary["chip"]["toml"])
    assert settings["chips"] == {"int8": {"rounding": "truncate"}}
    project.write("mine/case.toml", f'model = "m.tflite"\n{summary["chip"]["toml"]}')
    assert sweep(f"mine {line}", 0)["compared"] == ["csim against fixed"]


def test_each_operator_may_have_a_rounding_rule_of_its_own(plant, sweep):
    plant('return ops.with_rounding(node, graph, "truncate") if node.op == "dense" else node')
    settings = sweep("--operators FULLY_CONNECTED,MUL --count 6 --jobs 1 --shrink 2")["chip"]["toml"]
    assert tomllib.loads(settings)["chips"]["int8"]["rounding"] == {"dense": "truncate"}


def test_rounding_and_two_larger_faults_of_one_operator_are_told_apart(plant, sweep):
    plant("""
        if node.op == "conv" and node.attrs["strides"][0] == 3:
            return dataclasses.replace(node, arrays=node.arrays | {"weights": -node.arrays["weights"]})
        if node.op == "conv":
            return changed(ops.with_rounding(node, graph, "truncate"), clamp=[-128, 127])
    """)
    found = sweep("--operators CONV_2D --count 24 --jobs 1")["findings"]
    assert sorted(each["max_steps"] > 1 for each in found) == [False, True, True]
    smallest = [each["model"][-1] for each in found if each["max_steps"] > 1]
    assert sorted(("stride" in each, "activation" in each) for each in smallest) == [
        (False, True),
        (True, False),
    ]


@pytest.mark.parametrize(
    "fault",
    [
        """
        if node.op == "conv" and node.attrs["strides"][0] == 2: return shifted(node, 9)
        if node.op == "conv" and node.attrs["strides"][0] == 3: return shifted(node, -9)
        """,
        """
        if node.op == "conv" and node.attrs["strides"][0] == 3: return shifted(node, 9)
        if node.op == "conv" and len(node.arrays["weights"]) > 124: return shifted(node, 9)
        """,
    ],
    ids=["two values of an attribute", "an attribute and a size"],
)
def test_two_faults_of_one_operator_stay_two(plant, sweep, fault):
    plant(fault)
    first, second = sweep("--operators CONV_2D --count 40 --jobs 1")["findings"]
    assert first["needs"] != second["needs"]
    assert first["case"] != second["case"]


def test_a_missing_operator_is_coverage_and_one_message_is_one_finding(plant, sweep, capsys):
    plant("""
        if node.file_op == "Tanh": raise regression.DeviceError("it died\\nDidn't find op for opcode 'TANH'")
        if node.file_op != "Relu": raise regression.BuildError(f"acme:\\nerror: table {id(node)} full")
    """)
    summary = sweep("--operators Tanh,Sigmoid,Erf,Relu --count 14 --jobs 1 --shrink 1")
    assert [sorted(finding["operators"]) for finding in summary["findings"]] == [["Erf", "Sigmoid"]]
    assert [one["op"] for one in summary["missing"]] == ["Tanh"]
    assert "Tanh." in capsys.readouterr().out.partition("Missing")[2]
    assert sweep("--operators Tanh,Relu --count 5 --jobs 1", 0)["findings"] == []


@pytest.mark.slow
def test_what_is_known_is_green_under_any_seed_until_it_is_mended_or_joined(plant, sweep, project, capsys):
    strided = 'if node.op == "max_pool" and node.attrs["strides"][1] == 3: return shifted(node, 9)'
    line = "--operators MAX_POOL_2D --count 16 --jobs 1"
    plant(LOST_ACTIVATION)
    sweep(line)
    shutil.copy(project.path / "out/sweep.json", project.path / "known.json")
    line += " --known known.json"
    for seed in (1, 2, 3):
        assert [one["known"] for one in sweep(f"{line} --seed {seed}", 0)["findings"]] == [True]
    plant(f"{strided}\n{LOST_ACTIVATION}")
    assert sorted(one["known"] for one in sweep(f"{line} --count 30")["findings"]) == [False, True]
    plant("pass  # mended")
    capsys.readouterr()
    sweep(f"{line} --count 1", 0)
    assert "Mended: MAX_POOL_2D, missing clamp" in capsys.readouterr().out


def test_a_known_fault_that_spreads_to_another_activation_is_new(plant, sweep):
    line = "--operators MAX_POOL_2D --jobs 1"
    # Only RELU_N1_TO_1 clamps below zero.
    is_signed = 'node.attrs["clamp"][0] < graph.tensors[node.outputs[0]].quantization.zero_point'
    plant(LOST_ACTIVATION.replace(":", f" and {is_signed}:", 1))
    assert sweep(f"{line} --count 20")["findings"][0]["needs"] == {"activation": ["RELU_N1_TO_1"]}
    line += " --count 1 --known out/sweep.json"
    sweep(line, 0, report="same")
    plant(LOST_ACTIVATION)
    assert [one["known"] for one in sweep(line, report="spread")["findings"]] == [False]


@pytest.mark.slow
def test_a_clamp_that_two_pools_lose_is_new_in_a_third_operator(plant, sweep):
    plant(LOST_ACTIVATION.replace('== "max_pool"', 'in ("max_pool", "average_pool", "add")'))
    (finding,) = sweep("--operators MAX_POOL_2D,AVERAGE_POOL_2D --count 12 --jobs 1")["findings"]
    assert len(finding["operators"]) == 2
    assert brief(sweep("--operators ADD --count 8 --jobs 1 --known out/sweep.json")) == {
        ("ADD", "mismatch", "missing clamp")
    }


@pytest.mark.slow
def test_a_lost_activation_is_named_under_the_chips_own_rounding(plant, sweep):
    plant("""
        if node.op == "conv" and node.arrays["weights"].size > 20:
            node = dataclasses.replace(node, arrays=node.arrays | {"bias": node.arrays["bias"] + 40})
        return changed(node, clamp=[-128, 127])
    """)
    found = sweep("--operators CONV_2D,MAX_POOL_2D --count 12 --jobs 1")["findings"]
    (lost,) = (one for one in found if "activation" in one["needs"] and one["max_steps"] > 1)
    assert (lost["cause"], sorted(lost["operators"])) == ("missing clamp", ["CONV_2D", "MAX_POOL_2D"])


@pytest.mark.slow
def test_a_boards_fault_is_not_mended_by_a_sweep_without_the_board(plant, sweep, project):
    plant(LOST_ACTIVATION)
    earlier = sweep("--operators MAX_POOL_2D --count 4 --jobs 1 --shrink 1")
    earlier["findings"][0]["stage"] = "hardware"
    project.write("known.json", json.dumps(earlier))
    plant("pass  # The simulator was never wrong.")
    assert sweep("--operators MAX_POOL_2D --count 1 --jobs 1 --known known.json", 0)["mended"] == []


@pytest.mark.slow
def test_a_simulators_fault_is_not_put_down_to_a_board_that_is_right(plant, sweep, project):
    plant(LOST_ACTIVATION)
    project.write("site/planted.py", chip(LOST_ACTIVATION).replace('stage == "hardware"', "False"))
    (finding,) = sweep("--operators MAX_POOL_2D --count 4 --jobs 1 --shrink 1")["findings"]
    assert (finding["stage"], finding["cause"]) == ("csim", "missing clamp")


def test_a_warning_does_not_excuse_a_crash_and_words_in_brackets_tell_two_apart(plant, sweep):
    plant("""
        log = {"Tanh": "[E] the table failed at [1, 2]", "Erf": "[E] the pool failed at [3]"}[node.file_op]
        raise regression.DeviceError(f"it died\\nwarning: --fast is not supported\\n{log}")
    """)
    found = sweep("--operators Tanh,Erf --count 3 --jobs 1 --shrink 0")["findings"]
    assert sorted((one["op"], one["kind"]) for one in found) == [("Erf", "crash"), ("Tanh", "crash")]


def test_a_known_fault_that_no_model_meets_is_not_called_mended(plant, sweep):
    plant('if node.op == "max_pool" and node.attrs["strides"] == [3, 3]: return shifted(node, 9)')
    sweep("--operators MAX_POOL_2D --count 30 --jobs 1")
    summary = sweep("--operators MAX_POOL_2D --count 1 --jobs 1 --known out/sweep.json", 0)
    assert (summary["failed"], summary["mended"], len(summary["findings"])) == (0, [], 1)


def test_like_takes_the_operators_and_sizes_of_a_folder_of_cases(plant, sweep, project):
    plant("pass")
    nodes = [
        onnx.helper.make_node("Conv", ["x", "w"], ["c"], strides=[1, 4]),
        onnx.helper.make_node("Relu", ["c"], ["y"]),
    ]
    arrays = {"w": np.full((3, 137, 1, 7), 0.1, np.float32)}
    project.case(model=projects.assemble(nodes, {"x": [1, 137, 40, 40]}, {"y": [1, 3, 40, 9]}, arrays))
    operators = sweep("--like cases --count 10 --jobs 1", 0)["operators"]
    assert operators.keys() == {"Conv", "Relu"}
    covered = operators["Conv"]["covered"]
    for name, value in (("input channels", "137"), ("kernel", "(1, 7)"), ("stride", "(1, 4)")):
        assert value in covered[name]


def test_a_fault_in_the_state_between_samples_is_found(plant, sweep):
    plant("pass")  # This simulator starts every sample afresh.
    (finding,) = sweep("--operators SVDF --count 6 --jobs 1 --shrink 12")["findings"]
    assert "sequence" in finding["needs"]
    assert main(["check", f"out/{finding['case']}"]) == 1


def test_a_sweep_that_does_not_finish_withdraws_the_report_and_leaves_a_usable_folder(plant, sweep, project):
    plant(LOST_ACTIVATION)
    line, out = "--operators MAX_POOL_2D --count 4 --jobs 1 --shrink 1", project.path / "out"
    sweep(line)
    plant('raise regression.StageSkippedError("the licence has run out")')
    sweep(line, 2)
    assert "findings" not in json.loads((out / "sweep.json").read_text())
    assert "not finished" in (out / "index.html").read_text()
    plant(LOST_ACTIVATION)
    sweep(f"{line} --known out/sweep.json", 0)
    for name in ("sweep.json", "index.html"):  # as if the disk had filled before they were written
        (out / name).unlink()
    sweep(line)


def test_it_outlives_crashes_and_refusals_and_keeps_their_words_as_text(plant, sweep, project, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch := project.pytester.mkdir("scratch")))
    plant("""
        if node.file_op == "Tanh": os.kill(os.getpid(), signal.SIGKILL)
        if node.file_op == "Sigmoid": raise regression.BuildError("acme:\\nerror: <b>no</b> table\\nbye")
    """)
    summary = sweep("--operators Tanh,Sigmoid,Relu --count 7 --jobs 1")
    assert brief(summary) == {
        ("Tanh", "crash", "the process was killed by signal 9 (Killed)"),
        ("Sigmoid", "refused", "error: <b>no</b> table"),
    }
    assert summary["operators"]["Relu"]["outcomes"]["exact"]
    assert not list(scratch.glob("*/model.onnx"))
    assert "&lt;b&gt;no" in (project.path / "out" / "index.html").read_text()
    assert main(["check", f"out/{summary['findings'][1]['case']}"]) == 1


@pytest.mark.slow
def test_a_hang_is_a_finding_whose_case_ends(plant, sweep, project):
    plant("time.sleep(600)")
    (finding,) = sweep("--operators Relu --count 1 --timeout 6")["findings"]
    assert (finding["kind"], finding["cause"]) == ("crash", "it ran past the time limit")
    assert main(["check", f"out/{finding['case']}"]) == 1


@pytest.mark.slow
def test_a_case_lends_the_hooks_of_its_conftest(project, sweep):
    project.hooks(chip(LOST_ACTIVATION))
    project.write("mine/case.toml", 'model = "m.tflite"')
    (finding,) = sweep("mine --operators MAX_POOL_2D --count 4 --jobs 1")["findings"]
    (project.path / "out" / finding["case"]).rename(project.path / "cases" / "found")
    project.run().assert_outcomes(failed=1)
    assert project.failed_boundaries() == {("fixed", "csim")}


ADAPTER = """
import numpy as np, onnx, onnxruntime

def build(job):
    model = onnx.load(job.model)
    for node in model.graph.node:
        node.op_type = node.op_type.replace("Abs", "Identity")
    onnx.save(model, "compiled.onnx")
    return {"compiled": "compiled.onnx"}

def csim(job, samples):
    session = onnxruntime.InferenceSession(job.compiled)
    for sample in samples:
        noise = np.random.default_rng(0)
        yield [(each * noise.normal(1, 0.03, each.shape)).astype("f") for each in session.run(None, sample)]
"""


def test_against_float_noise_is_no_finding_and_the_saved_case_finds_the_adapter(project, sweep, capsys):
    case = project.case(text='platforms = ["mine"]\n[chips.mine]\ntoolchain = "tools/adapter.py"')
    project.write("cases/net/tools/adapter.py", ADAPTER)
    summary = sweep(f"{case} --operators Abs,Sin --count 8 --jobs 1")
    assert brief(summary) == {("Abs", "mismatch", "unknown")}
    assert summary["operators"]["Sin"]["outcomes"]["close"]
    assert main(["check", f"out/{summary['findings'][0]['case']}"]) == 1
    assert "csim against float" in capsys.readouterr().out


FLOAT_ADAPTER = """
import onnx, onnxruntime

TAKES = "float onnx"

def build(job):
    return {"rtol": 1e-5}

def fixed(job, samples, lost="nothing", gain=1):
    model = onnx.load(job.model)
    for node in model.graph.node:
        node.op_type = node.op_type.replace(lost, "Identity")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return ([each * gain for each in session.run(None, sample)] for sample in samples)

def csim(job, samples):
    return fixed(job, samples, "Neg", 1 + 2e-7)
"""


def test_an_adapter_gets_the_models_that_it_takes_and_its_own_rtol(project, sweep, capsys):
    project.write("pyproject.toml", '[tool.regression.chips.mine]\ntoolchain = "adapter.py"')
    project.write("adapter.py", FLOAT_ADAPTER)
    summary = sweep("--platform mine --operators Neg,Sin,ADD --count 8 --jobs 1 --shrink 1")
    # A Neg that does nothing looks like an input with its sign flipped, but Sin is fed rightly.
    assert brief(summary) == {("Neg", "mismatch", "unknown")}
    assert summary["operators"].keys() == {"Neg", "Sin"}
    sweep("--platform mine --format tflite --count 1", 2)
    assert "mine takes a float ONNX model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--operators CONV2D", "Did you mean 'CONV_2D'?"),
        ("--platform tosa --operators Conv", "no tflite models with the operator 'Conv'"),
        ("--platform int9", "Did you mean 'int8'?"),
        ("--known absent.json", "cannot be read"),
        ("--known conftest.py", "is not the sweep.json"),
        ("--like absent", "does not exist"),
        ("--like cases", "has no case.toml"),
        ("--count 0", "Give a number from 1"),
        ("--jobs 0", "Give a positive number"),
        ("--device nowhere://x", "nowhere"),
        ("cases", "Name a case"),
        ("recorded", "replays a recording"),
    ],
)
def test_bad_input_is_refused_before_any_work(project, sweep, capsys, line, words):
    project.write("recorded/case.toml", 'model = "m.onnx"\n[backends.csim]\nuse = "dump"\npath = "x"')
    sweep(line, 2)
    assert words in capsys.readouterr().err


def test_another_report_is_not_overwritten(project, sweep):
    page = project.write("out/index.html", "a nightly run")
    sweep("--count 1", 2)
    assert page.read_text() == "a nightly run"


def test_a_toolchain_that_is_not_installed_is_no_finding(project, sweep, monkeypatch, capsys):
    monkeypatch.setenv("REGRESSION_TOOLCHAINS", str(project.path / "none"))
    sweep("--platform tosa --jobs 1", 2)
    assert "regression toolchains install tosa" in capsys.readouterr().err


def test_a_device_that_was_asked_for_and_ran_nothing_is_an_error(plant, sweep, capsys):
    plant("pass")
    sweep("--operators Relu --count 1 --device unicorn://cortex-m4", 2)
    assert "Nothing runs on unicorn://cortex-m4" in capsys.readouterr().err


@pytest.mark.slow
def test_the_built_in_toolchain_is_exact_in_the_simulator_and_on_a_board(sweep):
    summary = sweep("--count 8 --device unicorn://cortex-m4", 0)
    assert summary["compared"] == ["csim against fixed", "hardware against csim"]
    assert {"Conv", "CONV_2D"} <= summary["operators"].keys()


@pytest.mark.toolchain("tosa")
def test_it_finds_that_tosa_loses_a_pools_activation(sweep):
    summary = sweep("--platform tosa --count 40")
    assert any(op.endswith("POOL_2D") and cause == "missing clamp" for op, _, cause in brief(summary))
    outcomes = summary["operators"]["CONV_2D"]["outcomes"]
    assert outcomes["exact"] == sum(outcomes.values())
