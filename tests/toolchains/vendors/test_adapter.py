"""A user's adapter, as `[chips.NAME] toolchain = "FILE.py"`."""

import json
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper

import regression
from regression.core.errors import BuildError, DeviceError, ModelError, SettingsError
from regression.samples.sample_set import BATCH_BYTES
from tests.support import projects

X = projects.samples()["x"]
# It keeps every layer in float, so each should equal the float stage's.
PLAIN = """
import os, subprocess, sys, time
from pathlib import Path
import numpy as np

DEPENDS = []

def note(job, word):
    with (job.base / "calls").open("a") as file:
        print(word, os.getpid(), file=file)

def build(job):
    import onnx
    note(job, "build")
    print("the compiler's first words")
    network = onnx.load(job.model)
    np.savez("weights.npz", *(onnx.numpy_helper.to_array(each) for each in network.graph.initializer))
    BUILD
    return {"compiled": "weights.npz"}

def csim(job, samples):
    note(job, "csim")
    weights = list(np.load(job.compiled).values())
    for number, sample in enumerate(samples):
        hidden = sample["x"] @ weights[0]
        wide = hidden @ weights[1]
        y = wide @ weights[2]
        RUN
"""
CHIP = 'platforms = ["mine"]\n[chips.mine]\ntoolchain = "../../mine.py"\n'


def source(build="pass", run="yield [y]", more=""):
    return PLAIN.replace("BUILD", build).replace("RUN", run) + textwrap.dedent(more)


def load(folder, text, network=None, chip=None, **settings):
    (folder / "mine.py").write_text(text + f"\n# {folder}\n")
    onnx.save(network or projects.network(), folder / "model.onnx")
    chips = {"mine": {"toolchain": "mine.py", **(chip or {})}}
    settings = {"calibration": {"x": X}, **settings}
    return regression.load(folder / "model.onnx", base=folder, platform="mine", chips=chips, **settings)


def calls(folder, word):
    lines = [line.split() for path in folder.rglob("calls") for line in path.read_text().splitlines()]
    return [int(pid) for said, pid in lines if said == word]


def is_gone(pid):
    try:
        return psutil.Process(pid).wait(5) or True
    except psutil.NoSuchProcess:
        return True
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_cases_share_a_worker_and_a_build_and_leave_no_process(project):
    server = 'job.base.joinpath("server").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))'  # noqa: E501
    project.write("mine.py", source(build=server) + f"# {project.path}")
    for name in "ab":
        project.case(name, CHIP)
    project.run().assert_outcomes(passed=2)
    (worker,) = {*calls(project.path, "csim")}
    assert calls(project.path, "build") == [worker]
    assert is_gone(worker)
    assert is_gone(int((project.path / "cases/a/server").read_text()))
    assert project.entries()[0]["stages"]["fixed"]["status"] == "not-applicable"


@pytest.mark.slow
def test_xdist_workers_build_once(project):
    project.write("mine.py", source(build="time.sleep(1)") + f"# {project.path}")
    for name in "abcd":
        project.case(name, CHIP)
    project.run("-n", "2").assert_outcomes(passed=4)
    assert len(calls(project.path, "build")) == 1


def test_a_build_follows_its_options_files_helpers_and_sdk(tmp_path):
    def builds(**chip):
        load(tmp_path, source(more='DEPENDS = ["sdk"]'), chip=chip).run("csim", {"x": X})
        return len(calls(tmp_path, "build"))

    table = {"options": {"tables": ["table.txt"]}}
    (tmp_path / "sdk").mkdir()
    (tmp_path / "table.txt").write_text("1")
    assert [builds(), builds(), builds(**table), builds(**table)] == [1, 1, 2, 2]
    for count, name in enumerate(["table.txt", "helper.py", "sdk/compiler"], 3):
        (tmp_path / name).write_text("2")
        assert builds(**table) == count


def test_the_tool_gets_static_shapes_and_its_own_environment(tmp_path):
    network = projects.network()
    for port in (*network.graph.input, *network.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "N"
    check = "assert [[d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*network.graph.input, *network.graph.value_info, *network.graph.output)] == [[2, 4], [2, 5], [2, 6], [2, 3]]"  # noqa: E501
    at_start = 'assert b"SDK_HOME=here" in Path("/proc/self/environ").read_bytes(); yield y'
    text = source(check, at_start, 'def environment(): return {"SDK_HOME": "here"}')
    pairs = {"x": X.reshape(3, 2, 4)}
    model = load(tmp_path, text, network, {"python": [sys.executable, "-B"]}, calibration=pairs)
    np.testing.assert_allclose(
        model.run("csim", pairs).floats["y"], model.run("float", pairs).floats["y"], 1e-4
    )


def test_a_calibration_method_that_the_build_never_reads_fails(project):
    project.case(text=f'calibration_method = "mse"\n{CHIP}')
    project.write("mine.py", source(build="print(job.calibration_method)"))
    project.run().assert_outcomes(passed=1)
    project.write("mine.py", source())
    project.run().assert_outcomes(failed=1)
    assert "the build by 'mine' never read it" in project.failures()


def test_the_one_worker_gets_the_variables_of_every_stage(tmp_path):
    text = source(run="job.details['seen'] = os.environ['A'] + os.environ['B']; yield y")
    tables = {"fixed": {"env": {"A": "a"}}, "csim": {"env": {"B": "b"}}}
    assert load(tmp_path, text, backends=tables).run("csim", {"x": X}).details["seen"] == "ab"
    tables["csim"]["env"]["A"] = "other"
    with pytest.raises(SettingsError, match=r"another stage gives env\.A another value"):
        load(tmp_path, text, backends=tables).run("csim", {"x": X})


@pytest.mark.parametrize(
    ("build", "message", "crashed"),
    [
        (
            'raise ValueError("no such operator")',
            r"ValueError: no such operator \(mine.py, line \d+\)",
            False,
        ),
        ("os.abort()", "killed by signal 6", True),
        ('print("opt(+0x16d5) [0x55963abd0830]\\n" * 50, end=""); os.abort()', "killed by signal 6", True),
        ('subprocess.run(["sh", "-c", "kill -SEGV $$"], check=True)', "sh was killed by signal 11", True),
        ('subprocess.run(["false"], check=True)', "false exited with status 1", False),
        ("time.sleep(600)", r"time limit of 4 s \(`build_timeout`\)", True),
    ],
)
def test_a_compiler_that_fails_is_a_build_error_with_its_log(tmp_path, build, message, crashed):
    limit = {"csim": {"build_timeout": 4}} if "sleep" in build else {}
    with pytest.raises(BuildError, match=f"(?s){message}.*the compiler's first words") as caught:
        load(tmp_path, source(build), backends=limit).run("csim", {"x": X})
    assert isinstance(caught.value, DeviceError) == crashed
    assert is_gone(*calls(tmp_path, "build"))


def test_a_compiler_that_aborts_is_not_called_a_device_error(project):
    project.write("mine.py", source(build="os.abort()") + f"# {project.path}")
    project.case(text=CHIP)
    project.run().assert_outcomes(failed=1)
    assert "killed by signal 6" in project.failures()
    assert "device error" not in project.failures()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("time.sleep(600 * (number == 2)); yield [y]", r"on sample 2, ran past its time limit of 1 s"),
        ("yield [y] if number < 3 else os._exit(0)", "on sample 3, exited with status 0"),
        ("yield from [[y]] * (number < 4)", "yielded 4 results for 6 samples"),
        ("yield from [[y]] * 2", "more results than it took samples"),
        ("yield [y, y]", "gave 2 outputs, but the model has 1"),
        ("yield {'out': y}", r"gave no output 'y', but \['out'\]"),
        ("yield None", "yielded NoneType"),
        ("job.layer_counters['y'] = 5; yield [y]", "a dict for each tensor"),
    ],
)
def test_a_simulator_that_fails_is_a_device_error(tmp_path, run, message):
    with pytest.raises(DeviceError, match=message):
        load(tmp_path, source(run=run), backends={"csim": {"timeout": 1}}).run("csim", {"x": X})


def test_the_next_call_gets_a_new_worker_after_a_crash(tmp_path):
    model = load(tmp_path, source(run="yield [y] if number < 2 else os.abort()"))
    with pytest.raises(DeviceError, match="signal 6"):
        model.run("csim", {"x": X})
    assert len(model.run("csim", {"x": X[:2]}).floats["y"]) == 2


@pytest.mark.parametrize(
    ("text", "chip", "error", "message"),
    [
        ("import acme_sdk", {}, SettingsError, "No module named 'acme_sdk'.*set `python`"),
        ("def csim(:", {}, SettingsError, "SyntaxError"),
        ("", {}, SettingsError, "is no adapter"),
        (source(), {"toolchain": "tosa"}, SettingsError, "name it as `base`"),
        (source(), {"python": "sdk/python"}, SettingsError, "sdk/python, cannot be started"),
        (source(more="TAKES = 'quantised tflite'"), {}, ModelError, "takes a quantised TFLite model"),
        (
            source(more="OPTIONS = ['level']"),
            {"options": {"levle": 1}},
            SettingsError,
            "Did you mean 'level'",
        ),
        (source("return {'complied': 'x'}"), {}, SettingsError, "Did you mean 'compiled'"),
        (source("return {'compiled': 'net.bin'}"), {}, BuildError, "left net.bin missing or empty"),
    ],
    ids=range(9),
)
def test_a_mistake_is_named(tmp_path, text, chip, error, message):
    with pytest.raises(error, match=message):
        load(tmp_path, text, chip=chip).run("csim", {"x": X})


@pytest.mark.parametrize(
    ("layers", "wrong"),
    [
        ("{'net/hidden:0': hidden[None], 'wide_MatMul_q': wide.ravel(), 'scratch': -wide}", False),
        ("{'t7': wide, 't3': hidden * 1.01, 't9': np.cos(99 * hidden)}", False),
        ("{'t0': hidden, 't1': -wide}", True),
        ("{'hidden': hidden, 'wide_out': -wide, 'copy': wide}", True),
    ],
    ids=["by name", "by values", "by order", "a name outweighs values"],
)
def test_layers_are_paired(tmp_path, layers, wrong):
    model = load(tmp_path, source(run=f"yield {layers} | {{'y': y}}"))
    ours, theirs = (model.run(stage, {"x": X}, 2) for stage in ("float", "csim"))
    for name, sign in (("hidden", 1), ("wide", -1 if wrong else 1)):
        np.testing.assert_allclose(theirs.floats[name], sign * ours.floats[name], 0.02, 1e-6, strict=True)
    assert theirs.layers_paired == (2, 2)


def test_a_copy_of_the_output_is_not_paired_by_its_misleading_name(tmp_path):
    nodes = [helper.make_node("Abs", ["x"], ["size"]), helper.make_node("Neg", ["size"], ["y"])]
    network = projects.assemble(nodes, {"x": [1, 4]}, {"y": [1, 4]})
    text = "def csim(job, samples):\n for s in samples: yield dict.fromkeys(['size-rs', 'y'], -abs(s['x']))"
    assert load(tmp_path, text, network).run("csim", {"x": X}, 2).floats.keys() == {"size-rs", "y"}


def test_a_layer_in_another_layout_is_turned_back(tmp_path):
    nodes = [helper.make_node("Abs", ["x"], ["size"]), helper.make_node("Neg", ["size"], ["y"])]
    network = projects.assemble(nodes, {"x": [1, 3, 4, 4]}, {"y": [1, 3, 4, 4]})
    images = {"x": np.random.default_rng(0).standard_normal((2, 1, 3, 4, 4), np.float32)}
    text = "def csim(job, samples):\n for s in samples: yield {'0': abs(s['x']).transpose(0, 2, 3, 1), 'y': -abs(s['x'])}"  # noqa: E501
    result = load(tmp_path, text, network, calibration=images).run("csim", images, 2)
    np.testing.assert_array_equal(result.floats["size"], np.abs(images["x"]))


def test_calibration_that_takes_several_batches_arrives_whole_and_in_order(tmp_path):
    shape = [1, BATCH_BYTES // 16]  # Two samples of both inputs fill a batch.
    network = projects.assemble(
        [helper.make_node("Add", ["x", "before"], ["sum"])], {"x": shape, "before": shape}, {"sum": shape}
    )
    text = (
        "def build(job):\n"
        "    numbered = enumerate(job.calibration)\n"
        "    ends = {f'{name} {n}': float(one[name][0, -1]) for n, one in numbered for name in one}\n"
        "    return {'counters': ends}"
    )
    samples = np.stack([np.full(shape, value, np.float32) for value in (1, 2, 3, 4, 5)])
    build = load(tmp_path, text, network, state={"before": "sum"}, calibration={"x": samples}).build
    assert [build.counters[f"x {number}"] for number in range(5)] == [1, 2, 3, 4, 5]
    assert [build.counters[f"before {number}"] for number in range(5)] == [0, 1, 3, 6, 10]


def test_state_is_fed_back_and_calibrated_on(tmp_path):
    network = projects.assemble(
        [helper.make_node("Add", ["x", "before"], ["sum"])], {"x": [1, 4], "before": [1, 4]}, {"sum": [1, 4]}
    )
    text = (
        "def build(job): return {'counters': {'last': float(job.calibration[-1]['before'][0, 0])}}\n"
        "def csim(job, samples):\n for s in SAMPLES: yield s['x'] + s['before']"
    )
    model = load(tmp_path, text.replace("SAMPLES", "samples"), network, state={"before": "sum"})
    np.testing.assert_allclose(model.run("csim", {"x": X}).floats["sum"], X.cumsum(0), atol=1e-6)
    assert model.build.counters["last"] == pytest.approx(X[:-1, 0, 0].sum())
    model = load(tmp_path, text.replace("SAMPLES", "list(samples)"), network, state={"before": "sum"})
    with pytest.raises(DeviceError, match="Yield a sample's outputs before taking the next"):
        model.run("csim", {"x": X})


def test_a_tflite_models_variables_are_forgotten_unless_it_streams(tmp_path):
    from tests.support.tflite import FileBuilder

    file = FileBuilder("float32")
    x, handle = file.input(1, 4, name="x"), file.tensor([], dtype="int32")
    file.main.tensors[handle].type = 13  # RESOURCE
    file.operator("VAR_HANDLE", [], handle, "VarHandle", sharedName="last")
    file.operator("ASSIGN_VARIABLE", [handle, x], [])
    file.operator("READ_VARIABLE", [handle], file.output(1, 4, name="y"))
    (tmp_path / "mine.py").write_text(
        "def csim(job, samples):\n for number, each in enumerate(samples): yield each['x'] * 0 + number"
    )
    chips, path = {"mine": {"toolchain": "mine.py"}}, file.save(tmp_path / "model.tflite")
    for state, wanted in ((None, [0, 0, 0]), ({}, [0, 1, 2])):
        model = regression.load(path, base=tmp_path, platform="mine", chips=chips, state=state)
        assert model.run("csim", {"x": X[:3]}).floats["y"][:, 0, 0].tolist() == wanted


@pytest.mark.parametrize(("gain", "outcome"), [("1.000001", "passed"), ("1.0001", "failed")])
def test_a_float_output_may_differ_by_the_builds_rtol(project, gain, outcome):
    same = f"def fixed(job, samples): return ([y * np.float32({gain})] for (y,) in csim(job, samples))"
    project.write("mine.py", source("return {'compiled': 'weights.npz', 'rtol': 1e-5}", more=same))
    project.case(text=f"bisect_builds = 0\n{CHIP}")
    project.run().assert_outcomes(**{outcome: 1})


def test_noise_from_a_tool_that_tells_no_scales_ranks_the_layers(project):
    coarse = "yield {name: each.round(1) for name, each in dict(hidden=hidden, wide=wide, y=y).items()}"
    project.write("mine.py", source(run=coarse))
    project.case(text=f"{CHIP}[tolerance.fixed]\nmin_snr_db = 90")
    project.run().assert_outcomes(failed=1)
    assert "'second'" in project.failures().partition("Layers that cost the most")[2]


def test_a_hardware_command_gets_the_compiled_file(project):
    project.write("mine.py", source())
    board = "import sys, numpy as np; a, b, c = np.load(sys.argv[1]).values(); np.save(sys.argv[3], np.load(sys.argv[2]) @ a @ b @ c)"  # noqa: E501
    command = json.dumps(["{{ python }}", "-c", board, "{{ artifact }}", "{{ input }}", "{{ output }}"])
    project.case(
        text=f'{CHIP}[backends.hardware]\nuse = "command"\ncommand = {command}\n[samples]\nhardware = 1'
    )
    project.run().assert_outcomes(passed=1)
    assert project.statuses()["hardware"] == "ran"


def test_the_manual_shows_a_real_adapter_of_under_40_lines():
    root = Path(regression.__file__).parent
    text = (root / "toolchains/vendors/adapters/tflite_micro.py").read_text()
    assert len(text.splitlines()) < 40
    assert text in (root.parent / "docs/extending.md").read_text()


@pytest.mark.parametrize(
    ("said", "fails"), [("E: field too wide", True), ("W: field nearly too wide", False)]
)
def test_a_message_that_the_adapter_calls_an_error_fails_the_build(tmp_path, said, fails):
    compiler = rf"subprocess.run(['printf', '\033[31m{said}\033[0m\n'])"
    model = load(tmp_path, source(compiler, more="ERRORS = ['^E: ']"))
    if fails:
        with pytest.raises(BuildError, match=r"(?s)logged an error.*\n    E: field too wide$"):
            model.run("csim", {"x": X})
    else:
        assert model.run("csim", {"x": X}).floats["y"].shape == (len(X), 1, 3)


def pixels_fed(folder, values, arguments):
    network = projects.assemble(
        [helper.make_node("Neg", ["x"], ["y"])], {"x": [1, 1, 16, 16]}, {"y": [1, 1, 16, 16]}
    )
    text = f"def csim(job, samples):\n for s in samples: yield job.pixels(s['x'], {arguments}).astype('f4')"
    samples = {"x": np.float32(values).reshape(1, 1, 1, 16, 16)}
    return load(folder, text, network, calibration=samples).run("csim", samples).floats["y"].ravel()


LEVELS = np.arange(256)


def test_a_chip_that_normalises_is_fed_the_pixels(tmp_path):
    np.testing.assert_array_equal(
        pixels_fed(tmp_path, (LEVELS - 116.28) / 57.12, "[116.28], [57.12]"), LEVELS
    )
    np.testing.assert_allclose(pixels_fed(tmp_path, LEVELS / 127.5 - 1, "[128], [128]"), LEVELS, atol=1)
    features = np.sin(LEVELS)
    np.testing.assert_allclose(
        pixels_fed(tmp_path, features, "[-4], [2], 'float32'"), features * 2 - 4, atol=1e-6
    )


@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        (LEVELS / 255, "[127.5], [127.5], 'float32'", "from 127.5 to 255 in steps of 0.5"),
        (LEVELS, "[0], [255], 'float32'", "in steps of 255"),
        (np.sin(LEVELS), "[0], [255]", "from -255 to 255"),
    ],
)
def test_a_normalisation_that_is_not_the_samples_own_is_refused(tmp_path, values, arguments, message):
    with pytest.raises(DeviceError, match=message):
        pixels_fed(tmp_path, values, arguments)


def test_the_page_says_how_far_apart_two_installations_are(project):
    """Outputs that are 1% larger are 40 dB from the others."""
    versions = "def versions(): return {'sdk': os.environ['RELEASE']}"
    project.write("mine.py", source(run="yield [y * job.options['gain']]", more=versions))
    text = 'platforms = ["a", "b", "c"]\n'
    for name, gain in {"a": 1, "b": 1, "c": 1.01}.items():
        python = json.dumps(["/usr/bin/env", f"RELEASE=r{name}", sys.executable])
        text += f'[chips.{name}]\ntoolchain = "../../mine.py"\npython = {python}\noptions.gain = {gain}\n'
    folder = project.case(text=text)
    np.savez(folder / "inputs.npz", **projects.samples(200))
    project.run().assert_outcomes(passed=3)
    page = (project.path / "reports/index.html").read_text()
    assert "<th>sdk</th><td>ra</td><td>rb</td><td>rc</td>" in page
    assert "<th>outputs against a</th><td>-</td><td>equal</td><td>about 40 dB</td>" in page


def test_a_chip_that_its_reference_only_imitates_is_held_to_float_and_to_the_golden(project):
    imitation = "def fixed(job, samples): return ([y * 1.1] for (y,) in csim(job, samples))"
    report = "return {'compiled': 'weights.npz', 'approximate': True}"
    project.write("mine.py", source(report, more=imitation))
    project.case(text=CHIP, golden=True)
    project.run("--regression-update").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
    compared = {(row["reference"], row["actual"]) for row in project.entry()["comparisons"]}
    assert compared == {("float", "fixed"), ("float", "csim"), ("golden", "float"), ("golden", "csim")}
