"""Boards as a project meets them: a real model, a case file and pytest."""

import json
import sys

import pytest
from onnx import helper

from regression.core import templating
from regression.targets.boards.protocol import FrameKind
from regression.targets.native.building import TargetCompiler
from tests.support import projects
from tests.support.bench import Bench


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_LOCKS", str(tmp_path / "locks"))


@pytest.mark.needs("qemu-system-arm", "arm-none-eabi-gcc")
def test_one_case_on_several_boards(project):
    devices = ["unicorn://cortex-m4", "qemu://mps3-an547"]
    project.case(text=f'devices = {devices}\n[backends.hardware.qemu]\ncompiler = "arm-none-eabi-gcc"\n')
    project.run().assert_outcomes(passed=2)
    stages = {entry["device"]: entry["stages"]["hardware"] for entry in project.entries()}
    assert [stages[url]["backend"] for url in devices] == ["unicorn", "qemu"]
    assert all(
        stage["emulated"] and stage["counters"]["instructions_per_sample"] for stage in stages.values()
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pty")
def test_a_serial_board_is_flashed_once_and_a_cycle_budget_binds(project, tmp_path):
    with Bench(tmp_path, "unicorn") as bench:
        keys = "\n".join(
            f"{key} = {json.dumps(value)}" for key, value in {**bench.settings, "ping_timeout": 2}.items()
        )
        project.case("fits", f"[backends.hardware.serial]\n{keys}\n")
        project.case(
            "slow", f"[budgets.hardware]\ncycles_per_sample = 10\n[backends.hardware.serial]\n{keys}\n"
        )
        result = project.run(f"--regression-device={bench.url}")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*slow*cycles_per_sample*10*"])
    assert bench.events.count("flashed") == 1


def test_an_absent_board_is_never_replaced_by_the_emulator(project, tmp_path):
    project.case()
    result = project.run(f"--regression-device=serial://{tmp_path}/ttyACM9")
    result.stdout.fnmatch_lines(["*ttyACM9 is absent*"])
    entry = project.entry()
    assert (entry["outcome"], entry["stages"]["hardware"]["status"]) == ("error", "error")


# Doubles its input, and fails if the board is not its alone. One case kills the worker that started it.
BOARD = """
import fcntl, os, sys, time
_, stage, case, source, target = sys.argv
if stage == "hardware":
    fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    if case.endswith("case_2"):
        os.kill(os.getppid(), 9)
        time.sleep(60)
    time.sleep(0.2)
open(target, "w").write("\\n".join(str(2 * float(word)) for word in open(source)))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_four_workers_share_one_board_although_its_holder_is_killed(project):
    words = ["{{ stage }}", "{{ case }}", "{{ input }}", "{{ output }}"]
    command = ["{{ python }}", "-S", str(project.write("board.py", BOARD)), *words]
    table = f'use = "command"\ncommand = {json.dumps(command)}\nlease_timeout = 120\n'
    table += 'input_format = "float-text"\noutput_format = "float-text"\n'
    stages = ["float", "fixed", "hardware"]
    text = "[samples]\nfloat = 1\nfixed = 1\nhardware = 1\n"
    text += "".join(f"[backends.{stage}]\n{table}" for stage in stages)
    double = projects.assemble([helper.make_node("Add", ["x", "x"], ["y"])], {"x": [1, 4]}, {"y": [1, 4]})
    for number in range(8):
        project.case(f"case_{number}", text, model=double, stages=stages)
    project.run("-n4").assert_outcomes(passed=7, failed=1)
    outcomes = {entry["case"]: entry["outcome"] for entry in project.entries()}
    assert outcomes == {f"case_{number}": "error" if number == 2 else "passed" for number in range(8)}


def test_with_no_layer_samples_a_board_sends_only_outputs(project, tmp_path):
    traced = []

    def listen(frame, raw):
        if frame.kind == FrameKind.RUN:
            traced.append(frame.payload[0])
        return raw

    with Bench(tmp_path, "unicorn") as bench:
        bench.spoil = listen
        settings = {**bench.settings, "ping_timeout": 2}
        keys = "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
        project.case(text=f"layer_samples = 0\n[backends.hardware.serial]\n{keys}\n")
        result = project.run(f"--regression-device={bench.url}")
    result.assert_outcomes(passed=1)
    assert project.entry()["stages"]["hardware"]["outputs_only"]
    assert "outputs only" in result.stdout.str()
    assert set(traced) == {0}


def test_a_rerun_renders_no_c_and_looks_at_no_object(project, monkeypatch):
    project.case()
    project.run().assert_outcomes(passed=1)
    render = templating.render

    def only_reports(name, *arguments, **context):
        assert name.startswith("report/")
        return render(name, *arguments, **context)

    monkeypatch.setattr(templating, "render", only_reports)
    monkeypatch.setattr(TargetCompiler, "compile", lambda *_: pytest.fail("asked for objects"))
    project.run().assert_outcomes(passed=1)
    assert set(project.statuses().values()) == {"ran"}
