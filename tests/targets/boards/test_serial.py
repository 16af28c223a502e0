"""serial://, against emulators behind a pty."""

import itertools
import json
import re
import subprocess
import sys
import time

import numpy as np
import pytest

from regression.cli import main
from regression.core import process
from regression.core.errors import DeviceError, SettingsError
from regression.core.result import Batch
from regression.formats.mlf.program import Buffer
from regression.graph.segments import POSITION
from regression.targets.boards import linking
from regression.targets.boards.microcontroller import PortingLayer
from regression.targets.boards.protocol import Frame, FrameKind
from regression.targets.cpus.family import Memory
from regression.targets.native.building import Templates
from tests.support import programs, sshd
from tests.support.bench import PORTS, Bench, infer, opened
from tests.support.programs import Y, samples

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pty")

QEMU = pytest.param("qemu", marks=pytest.mark.needs("qemu-system-arm"))
on_both = pytest.mark.parametrize("bench", ["unicorn", QEMU], indirect=True)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return programs.chain(tmp_path_factory.mktemp("chain"))


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("REGRESSION_RUN", "first")


@pytest.fixture
def bench(request, tmp_path, chain):
    """A board that holds `chain`."""
    with Bench(tmp_path, getattr(request, "param", "unicorn")) as bench:
        with pytest.raises(DeviceError, match="no firmware yet") as blank:
            bench.infer(chain, samples(1), flash_command=[], reset_command=[], ping_timeout=0.01)
        image = re.search(r"flash (.*firmware)\.elf", str(blank.value))[1]
        *command, kind = bench.settings["flash_command"]
        subprocess.run([*command, f"{image}.{kind.strip('{}')}"], check=True)
        bench.events.clear()
        yield bench


def once(kind, change, skip=0):
    """Spoils one frame of that kind among those of the samples: the first after `skip` others."""
    runs, seen = set(), itertools.count()

    def spoil(frame, raw):
        if frame.kind == FrameKind.RUN:
            runs.add(frame.sequence)
        return change(raw) if frame.kind == kind and frame.sequence in runs and next(seen) == skip else raw

    return spoil


def flip(raw):
    return raw[:-8] + bytes([raw[-8] ^ 0x10]) + raw[-7:]


def assert_right(result, count=3, step=1):
    np.testing.assert_array_equal(result.fixed[Y.name], samples(count)["x"] + 3 * step)


@on_both
def test_a_board_is_flashed_only_when_it_holds_another_build(bench, chain, tmp_path):
    result = bench.infer(chain, samples(), 2)
    assert_right(result)
    np.testing.assert_array_equal(result.fixed["first"], samples()["x"] + 1)
    assert (result.backend, result.emulated, result.counters["retries"]) == ("serial", None, 0)
    if bench.engine == "unicorn":  # QEMU's SysTick follows the host's clock here, and may not tick at all.
        assert result.counters["cycles_per_sample"] > 0
    assert bench.events == []
    other = programs.chain(tmp_path / "other", step=2)
    assert_right(bench.infer(other, samples()), step=2)
    assert bench.infer(other, samples(), emulated=True).emulated is True
    assert bench.events == ["flashed"]


@pytest.mark.needs("sshd", "ssh")
def test_a_board_on_another_machine_is_flashed_run_and_reset_there(bench, tmp_path, capsys):
    other = programs.chain(tmp_path / "other", step=2)
    with sshd.serving(tmp_path) as server:
        host = server.spec(REGRESSION_LOCKS=tmp_path / "far", PLACE="there")
        failing = [sys.executable, "-c", "import os, sys; sys.exit(os.environ['PLACE'])"]
        with pytest.raises(DeviceError, match=r"(?s)`flash_command` exited with status 1.*there\Z"):
            bench.infer(other, samples(), host=host, flash_command=failing)
        with pytest.raises(DeviceError, match=r"(?s)time limit.*was reset and answers again"):
            bench.infer(other, samples(1, programs.HANG), host=host, timeout=0.5)
        bench.spoil = once(FrameKind.DONE, flip)
        result = bench.infer(other, samples(), 2, host=host)
        assert main(["doctor", "--device", bench.url, "--host", host]) == 0
        assert result.details["build"] in capsys.readouterr().out
    assert_right(result, step=2)
    assert (bench.events, result.counters["retries"]) == (["flashed", "reset"], 1)


def test_a_stale_image_is_caught(bench, tmp_path):
    other = programs.chain(tmp_path / "other", step=2)
    with pytest.raises(DeviceError, match=r"stale image: build \w+, not \w+\. Flash .*firmware\.elf"):
        bench.infer(other, samples(), flash_command=[])
    with pytest.raises(DeviceError, match=r"stale image.*Check that `flash_command`"):
        bench.infer(other, samples(), flash_command=[sys.executable, "-c", "pass"])
    failing = [sys.executable, "-c", "import sys; sys.exit('no probe ' + sys.argv[1])", "{probe}"]
    with pytest.raises(DeviceError, match=r"(?s)`flash_command` exited with status 1.*no probe 683001\Z"):
        infer(other, f"{bench.url}?probe=683001", samples(), **{**bench.settings, "flash_command": failing})


# It leaves in the external memory what an earlier build put there.
SKIPPING = """
import subprocess, sys
*flash, elf = sys.argv[1:]
open("partial.elf", "wb").write(open(elf, "rb").read().replace(b"new weights", b"old weights"))
subprocess.run([*flash, "partial.elf"], check=True)
"""
EXTERNAL = """
MEMORY { EXTERNAL (r) : ORIGIN = 0x21000000, LENGTH = 1M }
SECTIONS { .weights : { KEEP(*(.weights)) } > EXTERNAL }
"""


@pytest.mark.parametrize("bench", [QEMU], indirect=True)
def test_a_flash_command_that_skips_a_memory_is_caught_until_it_is_mended(bench, project):
    port = PortingLayer("cortex-m4", Memory(0, 1 << 20, 0x2000_0000, 1 << 16, 4096))
    script = linking.linker_script(port, Templates((), None), heap=False).read_text() + EXTERNAL
    weights = project.write("w.c", '__attribute__((section(".weights"))) const char w[] = "new weights";')
    settings = bench.settings | {
        "sources": [*bench.settings["sources"], str(weights)],
        "linker_script": str(project.write("link.ld", script)),
    }

    def run(*wrapper):
        table = settings | {"flash_command": [*wrapper, *settings["flash_command"]]}
        keys = "\n".join(f"{key} = {json.dumps(value)}" for key, value in table.items())
        project.case(text=f"[backends.hardware.serial]\n{keys}\n")
        return project.run(f"--regression-device={bench.url}")

    run(sys.executable, "-c", SKIPPING).assert_outcomes(failed=1)
    assert "stale image: its section .weights at 0x21000000" in project.failures()
    run().assert_outcomes(passed=1)  # Its id is right already, and it is flashed all the same.
    run().assert_outcomes(passed=1)
    assert bench.events == ["flashed", "flashed"]


# As NXP's tools do, it writes a checksum into a reserved vector.
SIGNING = """
import subprocess, sys
*flash, elf = sys.argv[1:]
content = bytearray(open(elf, "rb").read())
content[content.index((0x20001000).to_bytes(4, "little"), 0x1000) + 0x1C] ^= 0xFF
open("signed.elf", "wb").write(content)
subprocess.run([*flash, "signed.elf"], check=True)
"""


@pytest.mark.parametrize("bench", [QEMU], indirect=True)
def test_a_tool_may_edit_the_vectors_when_the_constants_are_in_another_memory(bench, chain, tmp_path):
    port = PortingLayer("cortex-m4", Memory(0, 1 << 20, 0x2000_0000, 1 << 16, 4096))
    script = linking.linker_script(port, Templates((), None), heap=False).read_text()
    script = script.replace("MEMORY {", "MEMORY { EXTERNAL (r) : ORIGIN = 0x21000000, LENGTH = 1M")
    (tmp_path / "link.ld").write_text(script.replace(".srodata.*) } > FLASH", ".srodata.*) } > EXTERNAL"))
    flash = [sys.executable, "-c", SIGNING, *bench.settings["flash_command"]]
    assert_right(bench.infer(chain, samples(), base=tmp_path, linker_script="link.ld", flash_command=flash))


@pytest.mark.slow
def test_a_firmware_that_does_not_start_costs_only_its_case(bench, chain, tmp_path):
    stuck = '__attribute__((constructor)) static void stay(void) { for (;;) __asm__ volatile(""); }'
    with pytest.raises(DeviceError, match="did not start its firmware"):
        bench.infer(programs.mapping(tmp_path, "", prelude=stuck), samples(), ping_timeout=1)
    assert_right(bench.infer(chain, samples(), ping_timeout=1))


@on_both
def test_noise_costs_no_retry(bench, chain):
    noise = (
        b"Bootloader 2.1\r\n\x00\xff\xc0\xdb\xc0\xdb"
        + Frame(FrameKind.DONE, 5, bytes(80)).encode()
        + b"ready"
    )
    bench.spoil = lambda frame, raw: noise + raw
    result = bench.infer(chain, samples(), 2)
    assert_right(result)
    assert result.counters["retries"] == 0


@pytest.mark.parametrize(
    ("bench", "kind", "change"),
    [
        pytest.param("qemu", FrameKind.DONE, flip, marks=QEMU.marks),
        pytest.param("qemu", FrameKind.RUN, flip, marks=QEMU.marks),
        ("unicorn", FrameKind.LAYER, flip),
        ("unicorn", FrameKind.LAYER, lambda raw: b""),
        ("unicorn", FrameKind.RUN, flip),
        ("unicorn", FrameKind.RUN, lambda raw: raw[:30]),
        ("unicorn", FrameKind.RUN, lambda raw: b""),
        ("unicorn", FrameKind.DONE, lambda raw: raw[:30]),
    ],
    indirect=["bench"],
)
def test_a_spoilt_frame_is_retried_and_counted(bench, chain, kind, change):
    bench.spoil = once(kind, change)
    result = bench.infer(chain, samples(), 2)
    assert_right(result)
    assert result.counters["retries"] == 1


def test_a_board_is_not_pinged_while_its_request_is_on_the_wire(bench, chain):
    seen = []

    def at_600_baud(frame, raw):
        seen.append(frame.kind)
        if frame.kind == FrameKind.RUN:
            time.sleep(len(raw) * 10 / 600 - 0.5)
        return raw

    bench.spoil = at_600_baud
    assert_right(bench.infer(chain, samples(1), baud=600), count=1)
    assert FrameKind.PING not in seen[seen.index(FrameKind.RUN) :]


# A UART whose last 16 bytes leave only when more follow, or while the firmware waits for input.
LAGGING_PORT = f"""
#define regression_port_read uart_read
#define regression_port_write uart_write
#include "{PORTS / "mps2.c"}"
#undef regression_port_read
#undef regression_port_write

static uint8_t queue[16];
static uint32_t first, count;

static void send_one(void) {{ uart_write(&queue[first++ % 16], 1), count--; }}

size_t regression_port_read(uint8_t *data, size_t capacity) {{
  while (count) send_one();
  return uart_read(data, capacity);
}}

void regression_port_write(const uint8_t *data, size_t bytes) {{
  while (bytes--) {{
    if (count == 16) send_one();
    queue[(first + count++) % 16] = *data++;
  }}
}}
"""


@pytest.mark.parametrize("bench", [QEMU], indirect=True)
def test_a_fault_report_leaves_the_uart_before_the_restart(bench, chain, tmp_path):
    (tmp_path / "lagging.c").write_text(LAGGING_PORT)
    with pytest.raises(DeviceError, match="undefined instruction"):
        bench.infer(chain, samples(1, programs.TRAP), sources=[str(tmp_path / "lagging.c")])


def test_a_retried_sample_is_counted_once(bench, chain):
    clean = bench.infer(chain, samples()).counters
    bench.spoil = once(FrameKind.DONE, lambda raw: b"")
    assert bench.infer(chain, samples(), timeout=1).counters == {**clean, "retries": 1}


def test_a_link_that_always_fails_is_an_error(bench, chain):
    bench.spoil = lambda frame, raw: flip(raw) if frame.kind == FrameKind.LAYER else raw
    with pytest.raises(DeviceError, match="each of 4 tries"):
        bench.infer(chain, samples(), retries=3)


def test_a_restart_during_a_run_is_named(bench, chain):
    bench.spoil = once(FrameKind.DONE, lambda raw: Frame(FrameKind.IDENTITY, 0, bytes(20)).encode())
    with pytest.raises(DeviceError, match="restarted during a run"):
        bench.infer(chain, samples())


@pytest.mark.parametrize("bench", [QEMU], indirect=True)
@pytest.mark.parametrize(
    ("fault", "message"), [(programs.TRAP, "undefined instruction"), (programs.RECURSION, "stack overflow")]
)
def test_a_board_restarts_itself_after_a_fault(bench, chain, fault, message):
    with pytest.raises(DeviceError, match=message):
        bench.infer(chain, samples(1, fault))
    assert_right(bench.infer(chain, samples()))
    assert bench.events == []


@on_both
def test_a_hung_board_is_reset_and_the_next_case_works(bench, chain):
    with pytest.raises(DeviceError, match=r"(?s)time limit of 0.5 s.*was reset and answers again"):
        bench.infer(chain, samples(1, programs.HANG), timeout=0.5)
    assert_right(bench.infer(chain, samples()))
    assert bench.events == ["reset"]


def test_a_board_that_stays_dead_fails_the_rest_of_that_run_untouched(bench, chain, monkeypatch):
    assert_right(bench.infer(chain, samples()))
    bench.powered = False
    with pytest.raises(DeviceError, match=r"(?s)time limit.*did not bring the board back"):
        bench.infer(chain, samples(1, programs.HANG), timeout=0.2, ping_timeout=1)
    bench.powered = True
    with pytest.raises(DeviceError, match="found dead earlier in this run: it hung"):
        bench.infer(chain, samples())
    assert bench.events == ["reset", "flashed"]
    monkeypatch.setenv("REGRESSION_RUN", "second")
    assert_right(bench.infer(chain, samples(), ping_timeout=1))


def test_an_absent_port_is_an_error_unless_the_pool_has_another(bench, chain, tmp_path):
    absent, port = f"serial://{tmp_path}/ttyACM9", {"sources": bench.settings["sources"]}
    for settings in ({}, port):
        with pytest.raises(DeviceError, match="ttyACM9 is absent"):
            infer(chain, absent, samples(), **settings)
    result = infer(chain, f"{absent},{bench.url}", samples(), serial=port)
    assert_right(result)
    assert (result.details["device"], result.details["dead_devices"]) == (bench.url, absent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sources": []}, "needs a porting layer"),
        ({"linker_script": "absent.ld"}, "linker_script names .*absent.ld"),
        ({"cpu": "cortex-m44"}, "Did you mean 'cortex-m4'"),
    ],
)
def test_bad_settings_are_named(chain, tmp_path, settings, message):
    with Bench(tmp_path, "unicorn") as bench, pytest.raises(SettingsError, match=message):
        bench.infer(chain, samples(), **settings)


def test_doctor_tells_a_living_board_from_an_absent_one(bench, chain, tmp_path, capsys):
    build = bench.infer(chain, samples(1)).details["build"]
    absent = f"serial://{tmp_path}/ttyACM9"
    assert main(["doctor", "--device", f"{bench.url},{absent}"]) == 1
    words = " ".join(capsys.readouterr().out.split())
    assert f"ok {bench.url} answers, and holds build {build}" in words
    assert words.endswith(f"Needed and not usable: {absent}")


@pytest.mark.needs("qemu-system-arm")
def test_qemus_own_pty_with_a_users_linker_script(chain, tmp_path):
    script = (PORTS.parent / "link.ld.j2").read_text()
    script = re.sub(r"{% if (heap|thread_local) %}.*?{% endif %}", "", script, flags=re.S)
    sections = re.sub(r"{{ \"FLASH\".*?}}", "FLASH", script[script.index("SECTIONS") :])
    memory = (
        "MEMORY { FLASH (rx) : ORIGIN = 0, LENGTH = 1M\n RAM (rw) : ORIGIN = 0x21000000, LENGTH = 64K }\n"
    )
    (tmp_path / "my board.ld").write_text(memory + re.sub("{{.*?}}", "4096", sections))
    settings = {"sources": [str(PORTS / "mps2.c")], "linker_script": "my board.ld", "base": tmp_path}
    with pytest.raises(DeviceError) as absent:
        infer(chain, f"serial://{tmp_path}/none", samples(), ping_timeout=0.01, **settings)
    image = re.search(r"flash (.*\.elf)", str(absent.value))[1]
    command = ["qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-monitor", "none", "-nic", "none"]
    with process.started([*command, "-serial", "pty", "-kernel", image], stdout=subprocess.PIPE) as qemu:
        port = re.search(r"/dev/\S+", qemu.stdout.readline().decode())[0]
        assert_right(infer(chain, f"serial://{port}", samples(), ping_timeout=20, **settings))


VENDOR_STARTUP = """
  .syntax unified
  .section .vectors, "a"
  .word regression_stack_top, Reset_Handler
  .text
  .global Reset_Handler
  .thumb_func
Reset_Handler:
  bl main
"""
NO_COUNTER = """
#include <stdint.h>
void regression_port_counter_start(void) {}
uint64_t regression_port_counter_stop(void) { return 0; }
"""


@pytest.mark.parametrize("bench", [QEMU], indirect=True)
def test_a_port_with_its_own_startup_reports_no_counter_that_it_lacks(bench, chain, tmp_path):
    (tmp_path / "startup.s").write_text(VENDOR_STARTUP)
    (tmp_path / "counter.c").write_text(NO_COUNTER)
    sources = [*bench.settings["sources"], str(tmp_path / "startup.s"), str(tmp_path / "counter.c")]
    result = bench.infer(chain, samples(), sources=sources, startup=False)
    assert_right(result)
    assert set(result.counters) == {"flash_bytes", "ram_bytes", "retries"}


@pytest.mark.slow
@pytest.mark.needs("arm-none-eabi-gcc")
@pytest.mark.parametrize("bench", [QEMU], indirect=True)
@pytest.mark.parametrize("compiler", ["zig", "arm-none-eabi-gcc"])
@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m0plus", "cortex-m3"])
def test_smaller_cores_build_and_run_on_a_cortex_m4(bench, chain, cpu, compiler):
    assert_right(bench.infer(chain, samples(), cpu=cpu, compiler=compiler))


def test_a_sequence_starts_again_when_one_of_its_steps_is_lost(bench, tmp_path):
    body = "static char steps; *(char *)out[0] = steps = *(uint32_t *)in[0] ? steps + 1 : 1;"
    program = programs.mapping(tmp_path / "counting", body, [Buffer(POSITION, (), np.dtype("uint32"))])
    bench.spoil = once(FrameKind.DONE, flip, skip=2)
    with opened(program, bench.url, streaming=True, **bench.settings) as run:
        run(Batch({POSITION: np.arange(2, dtype=np.uint32)}))
        result = run(Batch({POSITION: np.arange(2, 4, dtype=np.uint32)}, start=2))
    assert (list(result.fixed[Y.name][:, 0]), result.counters["retries"]) == ([3, 4], 1)


def test_a_board_stays_leased_and_flashed_from_batch_to_batch(bench, chain, tmp_path):
    other = programs.chain(tmp_path / "other", step=2)
    with opened(other, bench.url, **bench.settings) as run:
        first = run(Batch(samples(), 2))
        with pytest.raises(DeviceError, match="still in use"):
            bench.infer(chain, samples(), lease_timeout=0)
        second = run(Batch(samples(), start=3))
    assert_right(second, step=2)
    assert second.counters == first.counters
    assert bench.events == ["flashed"]


@pytest.mark.slow
@pytest.mark.needs("qemu-system-riscv32")
@pytest.mark.parametrize("bench", ["virt"], indirect=True)
def test_a_risc_v_board_reports_a_fault_and_then_runs_again(bench, chain):
    with pytest.raises(DeviceError, match="undefined instruction in regression_run"):
        bench.infer(chain, samples(1, programs.TRAP))
    result = bench.infer(chain, samples())
    assert_right(result)
    assert result.counters["cycles_per_sample"] > 0
    assert bench.events == []
