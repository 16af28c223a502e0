"""Firmware that the user builds around the exported agent, and runtimes on serial boards."""

import hashlib
import json
import shlex
import subprocess

import numpy as np
import pytest

from regression.cli import main
from regression.core.errors import BuildError, DeviceError, SettingsError
from regression.targets.boards.protocol import FrameKind
from tests.support.bench import Bench
from tests.toolchains.firmware import runtimes
from tests.toolchains.firmware.runtimes import M4, RISCV, VIRT, X, assert_doubled, board, doubler, run
from tests.toolchains.firmware.test_runtimes import RESET, SUMMING

ARM_GCC = pytest.mark.needs("arm-none-eabi-gcc")
FIRST_BYTE = (
    "static int first;",
    "first = bytes ? model[bytes - 1] : -1",
    "for (volatile int i = 0; i < 50; i++); if (x[0] > 5) y[0] = first",
)


def built(folder, capsys, *options, sources="glue.c"):
    """By the very command that the export prints."""
    assert main(["firmware", "export", str(folder / "agent"), "--force", *map(str, options)]) == 0
    command = (
        capsys.readouterr().out.split("\n\n")[1].replace("YOUR_PORT ", "").replace("YOUR_SOURCES", sources)
    )
    subprocess.run(command, shell=True, cwd=folder, check=True)
    return {"elf": "app.elf"}


@pytest.mark.parametrize(
    "url",
    [
        board(M4, ARM_GCC),
        board("qemu://mps3-an547", ARM_GCC, pytest.mark.slow),
        board(VIRT, pytest.mark.needs("riscv64-unknown-elf-gcc")),
    ],
)
def test_the_printed_command_builds_a_firmware_that_is_sent_the_model(tmp_path, capsys, url):
    doubler(tmp_path, *FIRST_BYTE)
    table = built(tmp_path, capsys, "--device", url)
    result = run(tmp_path, table, url)
    assert_doubled(result)
    assert result.versions["hardware compiler"].startswith("GCC")
    assert result.counters["instructions_per_sample"] > 10
    assert run(tmp_path, table, url, X + 9).floats["y"][0, 0, 0] == (tmp_path / "model.onnx").read_bytes()[-1]


@ARM_GCC
def test_a_firmware_around_an_agent_that_an_earlier_release_exported_still_runs(tmp_path):
    agent = runtimes.EXAMPLES.parent / "tests" / "released" / "written_by_a5a3be4" / "agent"
    doubler(tmp_path, *FIRST_BYTE[:2], invoke="regression_layer(0, y, sizeof y)")
    command = shlex.split("arm-none-eabi-gcc -mcpu=cortex-m4 -mfloat-abi=hard -O2 -nostartfiles -o app.elf")
    sources = [*agent.glob("*.c"), "glue.c"]
    subprocess.run([*command, "-I", agent, "-T", agent / "link.ld", *sources], cwd=tmp_path, check=True)
    result = run(tmp_path, {"elf": "app.elf"}, dump_level=2)
    assert_doubled(result)
    assert result.layer_counters["y"]["instructions"] == result.counters["instructions_per_sample"] > 10


@ARM_GCC
def test_the_hash_is_that_of_the_users_binary(tmp_path, capsys):
    doubler(tmp_path, "int calls = 1;", invoke="calls++")
    table = built(tmp_path, capsys)
    subprocess.run(
        shlex.split("arm-none-eabi-objcopy -O binary --gap-fill 0xff app.elf app.bin"),
        cwd=tmp_path,
        check=True,
    )
    subprocess.run(shlex.split("arm-none-eabi-strip app.elf"), cwd=tmp_path, check=True)
    expected = hashlib.sha256((tmp_path / "app.bin").read_bytes()).hexdigest()[:32]
    assert run(tmp_path, table).versions["hardware image"] == expected


@ARM_GCC
def test_a_firmware_that_does_not_fit_the_case_is_refused(tmp_path, capsys):
    doubler(tmp_path)
    table = built(tmp_path, capsys, "--model", tmp_path / "glue.c")
    with pytest.raises(DeviceError, match="holds another model file than the case's"):
        run(tmp_path, table)
    with pytest.raises(SettingsError, match=r"for another processor.*--device unicorn://rv32imac"):
        run(tmp_path, table, RISCV)
    with pytest.raises(SettingsError, match="linked for another board"):
        run(tmp_path, table, "qemu://mps2-an386")
    (tmp_path / "big.bin").write_bytes(bytes(20000))
    table = built(tmp_path, capsys, "--device", f"{M4}?ram_size=16K")
    with pytest.raises(
        DeviceError, match=r"free RAM, and the model file has 20,000\. Put the model in flash"
    ):
        run(tmp_path, table | {"model": "big.bin"})
    (tmp_path / "main.c").write_text("int main(void) { for (;;); }")
    with pytest.raises(BuildError, match="never calls `regression_agent`"):
        run(tmp_path, built(tmp_path, capsys, sources="-ffunction-sections -fdata-sections glue.c main.c"))


def test_an_export_keeps_files_that_differ(tmp_path, capsys):
    command = ["firmware", "export", str(tmp_path)]
    assert main(command) == main(command) == 0
    (tmp_path / "port.c").write_text("mine")
    assert main(command) == 2
    assert "other versions of port.c" in capsys.readouterr().err
    assert (tmp_path / "port.c").read_text() == "mine"


@ARM_GCC
@pytest.mark.needs("qemu-system-arm")
def test_a_build_step_makes_the_firmware_for_each_device(project):
    command = [
        "arm-none-eabi-gcc",
        "{{ cpu_flags }}",
        "-O2",
        "-nostartfiles",
        "-I{{ agent }}",
        "{{ agent_sources }}",
    ]
    command += ["-T{{ agent }}/link.ld", "{{ case }}/glue.c", "-o", "app.elf"]
    folder = project.write(
        "cases/net/case.toml",
        f"""
        model = "model.onnx"
        devices = ["{M4}", "qemu://mps2-an500"]
        golden = false
        [backends.hardware]
        use = "firmware"
        elf = "{{{{ build }}}}/app.elf"
        build.command = {json.dumps(command)}
        """,
    ).parent
    doubler(folder, init="if (!bytes) return 1")
    project.run().assert_outcomes(passed=2)


@ARM_GCC
@pytest.mark.parametrize("device", [M4, M4 + runtimes.ARM_GCC])
def test_a_reset_that_is_alone_in_a_library_is_linked(tmp_path, device):
    table = doubler(tmp_path, "int calls;", invoke="y[0] = ++calls")
    (tmp_path / "reset.c").write_text("extern int calls; void regression_runtime_reset(void) { calls = 6; }")
    compile_ = "arm-none-eabi-gcc -mcpu=cortex-m4 -mfloat-abi=hard -c reset.c"
    subprocess.run(f"{compile_} && arm-none-eabi-ar r libr.a reset.o", shell=True, cwd=tmp_path, check=True)
    assert run(tmp_path, table | {"libraries": ["libr.a"]}, device).floats["y"][-1, 0, 0] == 7


@ARM_GCC
def test_a_prebuilt_library_is_linked_by_path_or_name(tmp_path):
    table = doubler(tmp_path, "int gain(void);", invoke="y[0] = gain()")
    for gain, linking in enumerate(
        [{"libraries": ["libgain.a", "m"]}, *[{"libraries": ["gain"], "flags": ["-L."]}] * 2]
    ):
        (tmp_path / "gain.c").write_text(f"int gain(void) {{ return {gain}; }}")
        compile_ = "arm-none-eabi-gcc -mcpu=cortex-m4 -mfloat-abi=hard -c gain.c"
        subprocess.run(
            f"{compile_} && arm-none-eabi-ar r libgain.a gain.o", shell=True, cwd=tmp_path, check=True
        )
        assert run(tmp_path, table | linking, M4 + runtimes.ARM_GCC).floats["y"][0, 0, 0] == gain


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_LOCKS", str(tmp_path / "locks"))


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "bench").mkdir()
    with Bench(tmp_path / "bench", "unicorn") as made:
        yield made


def test_a_serial_board_is_flashed_only_when_the_binary_changes(tmp_path, bench):
    table = doubler(tmp_path, "static int calls;", "if (calls++) return 1") | {
        "serial": bench.settings | {"ping_timeout": 2}
    }
    first = run(tmp_path, table, bench.url)
    assert_doubled(first)
    assert first.counters["cycles_per_sample"] > 10
    bench.events.clear()
    (tmp_path / "glue.c").write_text((tmp_path / "glue.c").read_text() + "/* A comment changes no code. */")
    assert_doubled(run(tmp_path, table, bench.url))
    assert bench.events == []
    doubler(tmp_path, invoke="y[0] = 7")
    assert run(tmp_path, table, bench.url).floats["y"][0, 0, 0] == 7
    assert bench.events == ["flashed"]


@pytest.mark.slow
@pytest.mark.parametrize(("reset", "state"), [(RESET, None), (RESET, {}), ("", {})])
def test_state_is_right_after_an_earlier_run_and_a_lost_reply(tmp_path, bench, reset, state):
    table = doubler(tmp_path, f"static float total[4]; {reset}", invoke=SUMMING) | {
        "serial": bench.settings | {"ping_timeout": 2}
    }
    table["timeout"] = 1
    run(tmp_path, table, bench.url, state=state)
    runs = []

    def lose_the_second_output(frame, raw):
        if frame.kind == FrameKind.RUN:
            runs.append(frame.sequence)
        return b"" if frame.kind == FrameKind.DONE and runs[1:2] == [frame.sequence] else raw

    bench.spoil = lose_the_second_output
    result = run(tmp_path, table, bench.url, state=state)
    np.testing.assert_array_equal(result.floats["y"], X if state is None else X.cumsum(0))
    assert result.counters["retries"] == 1


def test_a_serial_board_with_no_port_is_told_what_to_add(tmp_path):
    with pytest.raises(BuildError, match="porting layer is missing `regression_port_"):
        run(tmp_path, doubler(tmp_path), f"serial://{tmp_path}/none")
