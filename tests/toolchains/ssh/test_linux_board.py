"""`ssh://` against OpenSSH, with an adapter of the user's, LiteRT and ONNX Runtime."""

import fcntl
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import regression
from regression.cli import main
from regression.core.errors import DeviceError, NotApplicableError, SettingsError
from tests.support import projects
from tests.support.tflite import FileBuilder
from tests.support.tflite_recurrent import svdf
from tests.toolchains.firmware import runtimes

pytestmark = pytest.mark.needs("sshd", "ssh")

URL = "ssh://lab"
AARCH64 = Path(__file__).parents[3] / ".cache" / "aarch64"
# Its compiler exists only here, and its runtime only on the board.
ADAPTER = """
import numpy as np
import sys
sys.path.append({sdk!r})
import acme_compiler
from arithmetic import layers

FORMAT = acme_compiler.FORMAT

def build(job):
    np.savez("net.npz", **acme_compiler.weights(job.model))
    return {{"compiled": "net.npz"}}

def fixed(job, samples):
    for sample in samples:
        yield layers(np.load(job.compiled), sample["x"])

def hardware(job, samples):
    import os, time
    assert "acme_compiler" not in sys.modules and not job.model.exists()
    job.versions["acme runtime"] = "2.1"
    weights = dict(np.load(job.compiled))
    {statement}
    for sample in samples:
        yield layers(weights, sample["x"])
"""
COMPILER = """
import os, onnx
if "ON_BOARD" in os.environ:
    raise ImportError("no compiler here")
FORMAT = 1
def weights(path):
    return {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}
"""
# Whole numbers add up alike on every processor.
ARITHMETIC = """
import numpy as np
def layers(weights, values):
    found = {}
    for name, key in (("hidden", "w1"), ("wide", "w2"), ("y", "w3")):
        sums = np.rint(values * 1024).astype(np.int64) @ np.rint(weights[key] * 1024).astype(np.int64)
        values = found[name] = (sums / 2**20).astype(np.float32)
    return found
"""
FAULT = 'weights["w2"] = weights["w2"][::-1]'


def acme(project, linux, statement="", text="", python=sys.executable):
    project.write("sdk/acme_compiler.py", COMPILER)
    project.write("tools/arithmetic.py", ARITHMETIC)
    project.write("tools/acme.py", ADAPTER.format(sdk=str(project.path / "sdk"), statement=statement))
    chip = f'devices = ["{URL}"]\nplatforms = ["acme"]\n[chips.acme]\ntoolchain = "../../tools/acme.py"\n'
    return project.case(text=chip + linux.table(python, ON_BOARD=1) + text)


def test_an_adapter_runs_on_a_board_that_lacks_its_compiler(project, linux):
    acme(project, linux, text="[budgets.hardware]\nseconds_per_sample = 60")
    project.run("--regression-strict").assert_outcomes(passed=1)
    entry = project.entry()
    stage = entry["stages"]["hardware"]
    assert (entry["device"], stage["emulated"], stage["samples"]) == (URL, False, projects.SAMPLES)
    assert stage["counters"]["seconds_per_sample"] > 0
    assert (entry["versions"]["acme runtime"], entry["versions"]["board numpy"]) == ("2.1", np.__version__)
    assert not list(linux.folder.iterdir())


def test_a_planted_fault_is_located(project, linux):
    acme(project, linux, FAULT)
    project.run().assert_outcomes(failed=1)
    first = project.entry()["divergences"][0]
    assert (first["stage"], first["tensor"]) == ("hardware", "wide")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("os.abort()", "killed by SIGABRT"),
        ("import acme_runtime", "No module named 'acme_runtime'"),
        ("print(FORMAT)", "line 5 failed there with ImportError: no compiler here"),
    ],
)
def test_a_failure_on_the_board_is_told_and_leaves_nothing(project, linux, statement, message):
    acme(project, linux, statement)
    project.run().assert_outcomes(failed=1)
    assert message in project.failures()
    linux.assert_clean()


def test_a_runtime_that_hangs_is_ended(project, linux):
    record = project.path / "pid"
    acme(
        project, linux, f"open({str(record)!r}, 'w').write(str(os.getpid())); time.sleep(600)", "timeout = 4"
    )
    project.run().assert_outcomes(failed=1)
    assert "ran past its time limit of 4 s" in project.failures()
    linux.assert_clean()
    assert not psutil.pid_exists(int(record.read_text()))


def test_a_link_that_drops_is_tried_again(project, linux):
    marker = project.path / "dropped"
    statement = f"""if not os.path.exists({str(marker)!r}):
        import psutil
        open({str(marker)!r}, "w").close()
        next(each for each in psutil.Process().parents() if each.name().startswith("sshd")).kill()
        time.sleep(600)"""
    acme(project, linux, statement)
    project.run().assert_outcomes(passed=1)
    assert project.entry()["stages"]["hardware"]["counters"]["retries"] == 1
    linux.assert_clean()


def on_board(linux, path, inputs, dump_level=0, platform="int8", state=None, **keys):
    backends = {"hardware": linux.keys() | keys}
    model = regression.load(
        path, platform=platform, device=URL, backends=backends, calibration=inputs, state=state
    )
    return model.run("hardware", inputs, dump_level)


@pytest.fixture
def tflite(tmp_path):
    codes = np.random.default_rng(0).integers(-128, 128, (3, 1, 6, 6, 3), np.int8)
    return runtimes.small_network(tmp_path / "net.tflite"), {"x": codes}


def test_the_lease_is_on_the_board(linux, tflite):
    with (linux.folder / "pytest-npu-regression-linux.lock").open("w") as other_run:
        fcntl.flock(other_run, fcntl.LOCK_EX)
        with pytest.raises(DeviceError, match="in use by another run"):
            on_board(linux, *tflite, lease_timeout=0.3)


def test_a_board_with_another_host_key_is_refused(linux, tflite, tmp_path):
    known = linux.server.config.with_name("known_hosts")
    another = linux.server.config.with_name("user_key.pub").read_text()
    (tmp_path / "known").write_text(f"[127.0.0.1]:{linux.server.port} {another}")
    (tmp_path / "config").write_text(
        linux.server.config.read_text().replace(str(known), str(tmp_path / "known"))
    )
    with pytest.raises(DeviceError, match="Host key verification failed"):
        on_board(linux, *tflite, ssh_config=str(tmp_path / "config"))


def test_doctor_names_the_board(linux, capsys):
    main(["doctor", "--device", f"{URL}?ssh_config={linux.server.config}&python={sys.executable}"])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith(f"ok {URL}"))
    assert f"NumPy {np.__version__}" in line


def tflite_case(project, linux, text="", head='platforms = ["litert"]\n'):
    head += f'model = "net.tflite"\ndevices = ["{URL}"]\ngolden = false\nstages = ["fixed", "hardware"]\n'
    return project.write("cases/net/case.toml", head + linux.table() + text).parent / "net.tflite"


def test_litert_is_bit_true_at_every_layer(project, linux):
    runtimes.small_network(tflite_case(project, linux))
    project.run("--regression-strict").assert_outcomes(passed=1)
    assert "board ai_edge_litert" in project.entry()["versions"]


def test_litert_shows_its_layers(linux, tflite):
    expected = regression.load(tflite[0], platform="litert").run("fixed", tflite[1], 2).fixed
    actual = on_board(linux, *tflite, 2, "litert").fixed
    for name in runtimes.LAYERS:
        np.testing.assert_array_equal(actual[name], expected[name])


@pytest.mark.parametrize("state", ["", "state = {}\n"])
def test_a_model_with_variables_keeps_them_only_in_a_sequence(project, linux, state):
    builder = FileBuilder()
    svdf(builder, "int16")
    builder.save(tflite_case(project, linux, head=f'platforms = ["litert"]\n{state}'))
    project.run().assert_outcomes(passed=1)


IDLE_DELEGATE = """
#include <string.h>
static int prepare(void *context, void *delegate) { return 0; }
static void *delegate[16] = {0, prepare};
void *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
  return count == 1 && !strcmp(keys[0], "cores") && !strcmp(values[0], "2") ? delegate : 0;
}
void tflite_plugin_destroy_delegate(void *delegate) {}
"""


@pytest.mark.needs("gcc")
def test_a_delegate_gets_its_options_and_must_take_an_operator(linux, tflite, tmp_path):
    library = tmp_path / "idle.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=IDLE_DELEGATE.encode(), check=True
    )
    with pytest.raises(DeviceError, match="took none of the operators"):
        on_board(linux, *tflite, delegate=str(library), runtime_options={"cores": 2})


def test_a_float_file_is_held_to_float_in_onnx_runtime(project, linux):
    project.case(text=f'devices = ["{URL}"]\n{linux.table()}use = "ssh"\nprovider = "cpu"\nthreads = 1')
    project.run().assert_outcomes(passed=1)
    assert {(each["reference"], each["actual"]) for each in project.entry()["comparisons"]} == {
        ("float", "hardware")
    }


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({}, SettingsError, 'set use = "ssh"'),
        ({"use": "ssh", "delegate": "x.so"}, SettingsError, "nothing reads `delegate`"),
        ({"use": "ssh", "provider": "npu"}, DeviceError, "no provider 'npu'. It has .*CPUExecutionProvider"),
        ({"use": "ssh", "provider": "azure"}, DeviceError, "took none of the operators"),
        ({"use": "ssh", "python": "/absent/python"}, DeviceError, "/absent/python"),
    ],
)
def test_what_would_not_run_as_stated_is_refused(project, linux, keys, error, message):
    with pytest.raises(error, match=message):
        on_board(linux, project.case() / "model.onnx", projects.samples(), **keys)


def test_a_wrong_python_costs_only_the_cases_that_name_it(project, linux):
    for name, python in [("a", "/absent/python"), ("b", "/absent/python"), ("c", sys.executable)]:
        project.case(name, f'devices = ["{URL}"]\n{linux.table(python)}use = "ssh"')
    project.run().assert_outcomes(passed=1, failed=2)
    failures = {entry["case"]: str(entry.get("failures")) for entry in project.entries()}
    assert "/absent/python" in failures["a"]
    assert "found dead earlier" in failures["b"]


def test_a_compiled_model_is_never_replaced_by_its_source(project, linux):
    adapter = project.write("bare.py", "def build(job):\n    return {'compiled': job.model}")
    options = {
        "platform": "bare",
        "chips": {"bare": {"toolchain": str(adapter)}},
        "calibration": projects.samples(),
    }
    model = regression.load(
        project.case() / "model.onnx", device=URL, backends={"hardware": linux.keys()}, **options
    )
    with pytest.raises(NotApplicableError, match="a `hardware` function"):
        model.run("hardware", projects.samples())


@pytest.fixture
def aarch64_python(tmp_path):
    if not (AARCH64 / "bin" / "python3").exists():
        pytest.skip(".ci/run installs a Python for 64-bit Arm")
    # ONNX Runtime reads the processor's features from this file, and crashes on those of another family.
    root = tmp_path / "root"
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    cores = (
        f"processor\t: {n}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd03\n\n"
        for n in range(os.cpu_count())
    )
    (root / "proc" / "cpuinfo").write_text("".join(cores))
    command = shlex.join(
        ["qemu-aarch64", "-cpu", "cortex-a53", "-L", str(root), str(AARCH64 / "bin" / "python3")]
    )
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    return tmp_path / "python"


@pytest.mark.slow
@pytest.mark.needs("qemu-aarch64")
def test_a_planted_fault_is_located_on_64_bit_arm(project, linux, aarch64_python):
    acme(project, linux, FAULT, python=aarch64_python)
    project.run().assert_outcomes(failed=1)
    entry = project.entry()
    assert entry["versions"]["board system"].endswith("aarch64"), project.failures()
    assert entry["divergences"][0]["tensor"] == "wide"
    linux.assert_clean()


@pytest.mark.slow
@pytest.mark.needs("qemu-aarch64")
def test_onnx_runtime_runs_on_64_bit_arm(project, linux, aarch64_python):
    path, inputs = project.case() / "model.onnx", projects.samples()
    result = on_board(linux, path, inputs, use="ssh", python=str(aarch64_python))
    assert result.versions["board system"].endswith("aarch64")
    expected = regression.load(path).run("float", inputs).floats["y"]
    np.testing.assert_allclose(result.floats["y"], expected, atol=1e-5)
