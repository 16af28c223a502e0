"""What real chips and vendors' projects ask of our start-up code, as far as an emulator can show it."""

import re
import sys

import pytest

from regression.core import process
from regression.core.errors import DeviceError, SettingsError
from regression.targets.boards import linking
from regression.targets.boards.microcontroller import PortingLayer
from regression.targets.cpus.family import Memory
from regression.targets.native.building import Templates
from tests.support import programs, servers
from tests.support.bench import PORTS, Bench, infer
from tests.support.programs import Y, samples

pytestmark = pytest.mark.needs("gdb-multiarch", "qemu-system-arm")
on_risc_v = pytest.mark.needs("qemu-system-riscv32")

PRELUDE = """
#include <stdint.h>
#define WORD(address) (*(volatile uint32_t *)(address))
#define CSR(code) ".option push\\n.option arch, +zicsr\\n" code "\\n.option pop"
"""
ANSWER = "*(uint32_t *)out[0] = "
INSTRUCTIONS = 4_000_000
LOOP = f'uint32_t n = {INSTRUCTIONS // 2}; __asm__ volatile("1: subs %0, #1\\n bne 1b" : "+l"(n) : : "cc");'
# An instruction then takes 1,024 ns, and SysTick runs at 25 MHz, so the loop wraps its 24 bits six times.
SLOW_CLOCK, CYCLES = ("-icount", "shift=10"), INSTRUCTIONS * 25.6
HANDLER = "volatile uint32_t ticks; void SysTick_Handler(void) { ticks++; }"


def init(statements):
    return f"\nvoid regression_port_init(void) {{ {statements} }}"


def systick(reload, mode):
    return f"WORD(0xE000E014) = {reload}; WORD(0xE000E018) = 0; WORD(0xE000E010) = {mode};"


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_LOCKS", str(tmp_path / "locks"))


@pytest.fixture
def run(tmp_path):
    """One sample of `body`, with `port` among the board's sources. Gives the result and its first word."""

    def run(body, port="", family="arm", options=(), **settings):
        (tmp_path / "port.c").write_text(f'#include "regression_port.h"{PRELUDE}{port}')
        program = programs.mapping(tmp_path, body, prelude=PRELUDE)
        with servers.Server("qemu", family, tmp_path).running(*options) as server:
            settings = {**server.settings("gdb"), "sources": [str(tmp_path / "port.c")], **settings}
            result = infer(program, server.url("gdb"), samples(1), timeout=20, **settings)
        return result, int(result.fixed[Y.name].view("<u4")[0, 0])

    return run


def script(tmp_path, core, memory, change):
    port = PortingLayer(core, Memory(*memory, 1 << 16, 4096))
    text = linking.linker_script(port, Templates((), None), heap=False).read_text()
    (tmp_path / "board.ld").write_text(change(text))
    return str(tmp_path / "board.ld")


@pytest.mark.parametrize(
    ("port", "settings"),
    [
        pytest.param(HANDLER, {}, id="a handler of its own"),
        pytest.param(init(systick(24_999, 5)), {}, id="a SysTick that it polls"),
        pytest.param("", {"flash_origin": 0x1_0000}, id="behind a boot loader"),
        pytest.param("", {"cpu": "cortex-m0"}, id="cortex-m0", marks=pytest.mark.slow),
    ],
)
def test_a_long_layer_is_counted_whole(run, port, settings):
    result, _ = run(LOOP, port, options=SLOW_CLOCK, **settings)
    assert result.counters["cycles_per_sample"] == pytest.approx(CYCLES, rel=0.001)


def test_a_ports_tick_goes_on_while_cycles_are_counted(run):
    body = f"extern volatile uint32_t ticks; uint32_t before = ticks; {LOOP} {ANSWER} ticks - before;"
    result, ticks = run(body, HANDLER + init(systick(999_999, 7)), options=SLOW_CLOCK)
    assert result.counters["cycles_per_sample"] == pytest.approx(CYCLES, rel=0.002)
    assert ticks in (102, 103)


@pytest.mark.parametrize(
    ("body", "port"),
    [
        pytest.param(LOOP, init('__asm__("cpsid i");'), id="masked"),
        pytest.param(systick(9_999_999, 7) + LOOP, "", id="changed by the model"),
        pytest.param(LOOP, HANDLER + init(systick(999_999, 3)), id="on another clock"),
        pytest.param(LOOP, init("WORD(0xE000ED08) = 0x20030000;"), id="other vectors"),
    ],
)
def test_a_count_that_cannot_be_trusted_is_not_reported(run, body, port):
    result, _ = run(body, port, options=SLOW_CLOCK)
    assert "cycles_per_sample" not in result.counters
    assert not result.layer_counters
    assert "not reported" in result.details["cycles"]


def test_a_port_can_have_interrupts(run):
    port = "volatile uint32_t calls; static void on_uart(void) { calls++; }\n"
    port += "REGRESSION_INTERRUPTS = {[20] = on_uart};" + init("WORD(0xE000E100) = 1 << 20;")
    pend = 'WORD(0xE000E200) = 1 << 20; __asm__ volatile("dsb\\n isb");'
    assert run(f"extern volatile uint32_t calls; {pend} {ANSWER} calls;", port)[1] == 1


def test_weights_in_a_second_flash_are_loaded_and_a_flat_binary_is_refused(run, tmp_path):
    def with_second_flash(text):
        text = text.replace("MEMORY {", "MEMORY { QSPI (r) : ORIGIN = 0x21000000, LENGTH = 1K")
        return text.replace("  .stack ", "  .weights : { KEEP(*(.weights)) } > QSPI\n  .stack ")

    linker_script = script(tmp_path, "cortex-m4", (0, 1 << 20, 0x2000_0000), with_second_flash)
    weights = '__attribute__((section(".weights"))) const uint32_t weight = 1234;'
    body = f"extern const uint32_t weight; {ANSWER} weight;"
    assert run(body, weights, linker_script=linker_script)[1] == 1234
    sources = [str(tmp_path / "port.c"), str(PORTS / "unicorn.c")]
    program = programs.mapping(tmp_path, body, prelude=PRELUDE)
    with Bench(tmp_path, "unicorn") as bench, pytest.raises(SettingsError, match=r"{elf} in place of {bin}"):
        bench.infer(program, samples(1), sources=sources, linker_script=linker_script, ping_timeout=0.01)


# No emulator has caches, so the registers are plain memory that describes 4 KB of each.
START_UP = """
import struct, sys
from unicorn import *
from unicorn.arm_const import *
image, part = open(sys.argv[1], "rb").read(), int(sys.argv[2])
core, lines = Uc(UC_ARCH_ARM, UC_MODE_THUMB | UC_MODE_MCLASS), set()
core.ctl_set_tcg_buffer_size(1 << 24)
for origin in (0, 0x20000000, 0xE0000000):
    core.mem_map(origin, 1 << 20)
core.mem_write(0, image)
for address, value in ((0xE000ED00, part << 4), (0xE000ED78, 3), (0xE000ED80, 31 << 13)):
    core.mem_write(address, struct.pack("<I", value))
core.hook_add(UC_HOOK_MEM_WRITE, lambda *event: lines.add(event[4]), begin=0xE000EF60, end=0xE000EF60)
stack, entry = struct.unpack_from("<II", image)
core.reg_write(UC_ARM_REG_SP, stack)
core.emu_start(entry, 1 << 20, count=2000)
print(len(lines), struct.unpack("<I", core.mem_read(0xE000ED14, 4))[0] >> 16)
"""


def test_caches_are_emptied_and_turned_on_where_a_core_has_them(tmp_path):
    with Bench(tmp_path, "unicorn") as bench, pytest.raises(DeviceError) as blank:
        bench.infer(
            programs.chain(tmp_path), samples(1), flash_command=[], reset_command=[], ping_timeout=0.01
        )
    binary = re.search(r"flash (.*firmware)\.elf", str(blank.value))[1] + ".bin"
    for part, expected in ((0xC24, "0 0"), (0xC27, "128 3"), (0xD22, "128 15")):  # The M4, M7 and M55.
        assert process.run([sys.executable, "-c", START_UP, binary, str(part)]).log.strip() == expected


@on_risc_v
def test_a_stopped_cycle_counter_is_started_and_traps_suit_ibex(run):
    port = init('__asm__ volatile(CSR("csrsi mcountinhibit, 1"));')
    body = f'uint32_t word; __asm__ volatile(CSR("csrr %0, mtvec") : "=r"(word)); {ANSWER} word;'
    body += "for (volatile int i = 0; i < 1000; i++) continue;"
    result, mtvec = run(body, port, "riscv")
    assert result.counters["cycles_per_sample"] > 3000
    assert (mtvec > 0, mtvec % 256) == (True, 0)


@on_risc_v
def test_a_core_without_mcountinhibit_is_counted(run):
    result, _ = run("", family="riscv", options=("-cpu", "sifive-e31"))
    assert result.counters["cycles_per_sample"] > 0


@on_risc_v
@pytest.mark.needs("riscv64-unknown-elf-gcc")
def test_a_vendors_global_pointer_is_loaded(run, tmp_path):
    pointer = "\n__global_pointer$ = 0x81001800;\n"
    linker_script = script(
        tmp_path, "rv32imac", (0x8000_0000, 1 << 20, 0x8100_0000), lambda text: text + pointer
    )
    body = f'uint32_t word; __asm__ volatile("mv %0, gp" : "=r"(word)); {ANSWER} word;'
    settings = {"compiler": "riscv64-unknown-elf-gcc", "linker_script": linker_script}
    assert run(body, family="riscv", **settings)[1] == 0x8100_1800


@pytest.mark.parametrize(
    "url", ["unicorn://cortex-m4", "qemu://mps3-an547", pytest.param("qemu://virt-rv32", marks=on_risc_v)]
)
def test_a_firmware_built_without_optimisation_links_and_runs(tmp_path, url):
    result = infer(programs.chain(tmp_path), url, samples(), flags=["-O0"])
    assert (result.fixed[Y.name] == samples()["x"] + 3).all()
