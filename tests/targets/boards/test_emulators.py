"""Firmware on Unicorn and QEMU, with both compilers."""

import hashlib
import math
import subprocess

import numpy as np
import pytest

from regression.core import cache, templating
from regression.core.errors import BuildError, DeviceError, SettingsError
from regression.formats.mlf.program import Buffer
from regression.targets.native import simulator
from tests.support import programs
from tests.support.bench import infer
from tests.support.programs import Y, samples

UNICORN = "unicorn://cortex-m4"
RISCV, VIRT = "unicorn://rv32imac", "qemu://virt-rv32"
GCC, RISCV_GCC = "?compiler=arm-none-eabi-gcc", "?compiler=riscv64-unknown-elf-gcc"


def board(url, *marks):
    programs = {"qemu://mps": "qemu-system-arm", VIRT: "qemu-system-riscv32"}
    needs = [name for part, name in programs.items() if part in url] + url.split("compiler=")[1:]
    return pytest.param(url, marks=[pytest.mark.needs(*needs), *marks])


BOARDS = [
    board(UNICORN),
    board(UNICORN + GCC),
    board("qemu://mps2-an386"),
    board("qemu://mps2-an500" + GCC),
    board("qemu://mps3-an547"),
    board(RISCV),
    board(VIRT),
    board(VIRT + RISCV_GCC),
    *(
        board(url, pytest.mark.slow)
        for url in (
            "unicorn://cortex-m7",
            "unicorn://cortex-m33",
            "qemu://mps2-an386" + GCC,
            "qemu://mps2-an500",
            "qemu://mps3-an547" + GCC,
        )
    ),
]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return programs.chain(tmp_path_factory.mktemp("chain") / "my modèle, v2")


@pytest.mark.parametrize("url", BOARDS)
def test_outputs_layers_and_counts(chain, url):
    x = samples()["x"]
    traced, plain = infer(chain, url, samples(), 2), infer(chain, url, samples())
    np.testing.assert_array_equal(traced.fixed["first"], x + 1)
    np.testing.assert_array_equal(traced.fixed["second"], (x + 2).reshape(-1, 16, 4).transpose(0, 2, 1))
    np.testing.assert_array_equal(traced.fixed[Y.name], x + 3)
    np.testing.assert_array_equal(plain.fixed[Y.name], x + 3)
    assert list(plain.fixed) == [Y.name]
    assert plain.emulated is True
    assert plain.counters == traced.counters
    layers = [plain.layer_counters[name]["instructions"] for name in ("first", "second", Y.name)]
    assert sum(layers) == pytest.approx(plain.counters["instructions_per_sample"], abs=2)
    z = infer(chain, url, {"x": x, "gain": np.array([300, -7, 0], np.int16)}, entry=1).fixed["z"]
    np.testing.assert_array_equal(z, x * np.array([[300], [-7], [0]]))


@pytest.mark.parametrize(
    ("url", "iterations", "resolution"),
    [
        (UNICORN, 1_000_000, 0),
        pytest.param("qemu://mps2-an386", 1_000_000, 40, marks=pytest.mark.needs("qemu-system-arm")),
        pytest.param("qemu://mps3-an547", 1_000_000, 32, marks=pytest.mark.needs("qemu-system-arm")),
        (RISCV, 1_000_000, 0),
        pytest.param(VIRT, 1_000_000, 0, marks=pytest.mark.needs("qemu-system-riscv32")),
        # Past the wrap of SysTick's 24 bits, and of the 32 bits of one mailbox register.
        pytest.param(
            "qemu://mps2-an386",
            300_000_000,
            50,
            marks=[pytest.mark.needs("qemu-system-arm"), pytest.mark.slow],
        ),
        pytest.param(UNICORN, 1_500_000_000, 0, marks=pytest.mark.slow),
    ],
)
def test_a_loop_of_known_length_is_counted(tmp_path, url, iterations, resolution):
    # Three instructions, of 16 and 32 bits.
    loop = "uint32_t n = *(uint32_t *)in[0];"
    if "rv32" in url:
        loop += r'__asm__ volatile("1: xori t0, t0, 99\n addi %0, %0, -1\n bnez %0, 1b" : "+r"(n) :: "t0");'
    else:
        loop += r'__asm__ volatile("1: nop.w\n subs %0, #1\n bne 1b" : "+l"(n) :: "cc");'
    program = programs.mapping(tmp_path, loop, [Buffer("n", (), np.dtype("uint32"))])
    short, long = (
        infer(program, url, {"n": np.array([n], np.uint32)}).counters["instructions_per_sample"]
        for n in (100, 100 + iterations)
    )
    assert long - short == pytest.approx(3 * iterations, abs=resolution)


@pytest.mark.parametrize("url", BOARDS[:1] + BOARDS[2:7])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (programs.STRAY_WRITE, r"outside its memory.*0xf0000000\) in stray at pc.*finished was 'first'"),
        (programs.RECURSION, "stack overflow"),
        (programs.TRAP, "undefined instruction in regression_run"),
    ],
)
def test_a_processor_fault_is_a_device_error_with_its_place(chain, url, fault, message):
    with pytest.raises(DeviceError, match=message):
        infer(chain, url, samples(1, fault))


@pytest.mark.needs("qemu-system-arm")
@pytest.mark.parametrize("access", ["ldrd r2, r3, [%0]", "stm %0, {r2, r3}"])
def test_qemu_faults_on_the_unaligned_access_that_unicorn_completes(tmp_path, access):
    body = f'__asm__ volatile("{access}" : : "r"((char *)in[0] + 1) : "r2", "r3", "memory");'
    with pytest.raises(DeviceError, match=r"an unaligned access.* in regression_run"):
        infer(programs.mapping(tmp_path, body), "qemu://mps2-an386", samples(1))


@pytest.mark.parametrize("url", [UNICORN, RISCV])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("*(volatile char *)0x100 = 1;", r"a write to flash.*0x0*100\)"),
        ("(void)*(volatile char *)0x1fffffff;", r"a read outside its memory.*0x1fffffff"),
        ("for (volatile char *at = (char *)out[0];; at += 512) *at = *at;", "a read outside its memory"),
        ("((void (*)(void))((uintptr_t)out[0] | 1))();", r"a jump outside its code.*0x200"),
    ],
)
def test_unicorn_guards_flash_and_both_ends_of_ram(tmp_path, url, body, message):
    with pytest.raises(DeviceError, match=message):
        infer(programs.mapping(tmp_path, body), url, samples(1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (programs.STATUS, "status 7; .*\n.*printed: the kernel gave up"),
        (programs.OVERRUN, "past the end of output 'y"),
        (programs.UNDERRUN, "before the start of input 'x'"),
        (programs.EARLY_RETURN, "did not trace 'second'"),
    ],
)
def test_a_misbehaving_program_is_a_device_error(chain, fault, message):
    with pytest.raises(DeviceError, match=message):
        infer(chain, UNICORN, samples(1, fault), 2)


@pytest.mark.parametrize("url", [board(UNICORN), board("qemu://mps2-an386")])
def test_a_hang_ends_at_the_time_limit_and_the_next_run_works(chain, url):
    with pytest.raises(DeviceError, match=r"time limit of 1 s; the last tensor it finished was 'first'"):
        infer(chain, f"{url}?timeout=1", samples(1, programs.HANG))
    assert infer(chain, url, samples(1)).fixed[Y.name][0, 0] == 3


def test_an_output_that_nothing_writes_differs_from_the_simulators(chain):
    inputs = samples(2, programs.EARLY_RETURN)
    with simulator(chain) as run:
        simulated = run(0, inputs, False)[Y.name]
    assert not np.isin(infer(chain, UNICORN, inputs).fixed[Y.name], simulated).any()


def with_memory(folder, flash, ram):
    prelude = (
        f"static const char weights[{flash}] = {{1, 2}}; static volatile char arena[{ram}]; char seed = 5;"
    )
    body = "char *x = in[0]; arena[x[0]] += weights[x[0] + 1] + seed++; *(char *)out[0] = arena[0];"
    return programs.mapping(folder, body, prelude=prelude)


def test_flash_ram_and_stack_follow_the_program(tmp_path):
    small = infer(with_memory(tmp_path / "small", 1024, 1024), UNICORN, samples(1))
    large = infer(with_memory(tmp_path / "large", 101024, 51024), UNICORN, samples(1))
    assert large.fixed[Y.name][0, 0] == 7  # Initialised, zeroed and constant data all arrive.
    assert large.counters["flash_bytes"] - small.counters["flash_bytes"] == pytest.approx(100000, abs=16)
    assert large.counters["ram_bytes"] - small.counters["ram_bytes"] == 50000
    deep = programs.mapping(tmp_path / "deep", "volatile char frame[5000]; frame[*(char *)in[0]] = 1;")
    assert 5000 < infer(deep, UNICORN, samples(1)).counters["stack_bytes"] < 5400


@pytest.mark.needs("arm-none-eabi-objcopy")
def test_the_flat_binary_is_what_objcopy_makes(tmp_path):
    build = infer(with_memory(tmp_path, 1024, 1024), UNICORN, samples(1)).versions["hardware image"]
    images = (cache.root() / "entries").glob("linked-*/firmware.bin")
    folder = next(each.parent for each in images if bytes.fromhex(build) in each.read_bytes())
    command = [
        "arm-none-eabi-objcopy",
        "-O",
        "binary",
        "--gap-fill",
        "0xff",
        folder / "firmware.elf",
        tmp_path / "flat",
    ]
    subprocess.run(command, check=True)
    assert (folder / "firmware.bin").read_bytes() == (flat := (tmp_path / "flat").read_bytes())
    assert hashlib.sha256(flat.replace(bytes.fromhex(build), b"regression agent")).hexdigest()[:32] == build


@pytest.mark.parametrize("url", BOARDS[:2])
def test_a_model_too_large_says_by_how_much(tmp_path, url):
    program = with_memory(tmp_path, 101024, 51024)
    with pytest.raises(
        DeviceError, match=r"too large for the board: it needs [34]\d,\d+ more bytes of flash"
    ):
        infer(program, url, samples(1), flash_size="64K")
    with pytest.raises(DeviceError, match=r"needs 2\d,\d+ more bytes of RAM \(`ram_size` is 32,768"):
        infer(program, url, samples(1), ram_size=32768)
    assert infer(program, url, samples(1), flash_size="128K", ram_size="64K").fixed[Y.name][0, 0] == 7


@pytest.mark.parametrize(
    ("url", "settings", "message"),
    [
        (UNICORN, {"ram_size": "lots"}, "ram_size: write a size"),
        (UNICORN + "?timeot=3", {}, "Did you mean 'timeout'"),
        (UNICORN, {"retries": -1}, "retries"),
        ("qemu://mps2-an386", {"flash_size": "8M"}, "at most 4M"),
    ],
)
def test_bad_settings_are_named(chain, url, settings, message):
    with pytest.raises(SettingsError, match=message):
        infer(chain, url, samples(1), **settings)


def test_an_absent_qemu_is_an_error(chain, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match="qemu-system-arm was not found"):
        infer(chain, "qemu://mps2-an386", samples(1))


def test_a_missing_function_is_named_in_the_first_line(tmp_path):
    program = programs.mapping(tmp_path, "absent();", prelude="void absent(void);")
    with pytest.raises(BuildError, match=r"^Cannot link the program for cortex-m4: .*absent"):
        infer(program, UNICORN, samples(1))


def test_a_firmware_template_can_be_overridden(chain, tmp_path):
    name = "firmware/runtime/program.c.j2"
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(templating.find(name).read_text().replace("0xC3", "0x11"))
    result = infer(chain, UNICORN, samples(1, programs.EARLY_RETURN), templates=tmp_path)
    assert set(result.fixed[Y.name][0]) == {0x11}
    header = templating.find("firmware/startup.h").read_text()
    (tmp_path / "firmware" / "startup.h").write_text(
        header.replace("return (uint32_t)(", "return 77 | 0 * (")
    )
    assert infer(chain, UNICORN, samples(1), templates=tmp_path).counters["stack_bytes"] == 77
    (tmp_path / "firmware" / "main.c").touch()
    with pytest.raises(SettingsError, match=r"main\.c takes the place of no template"):
        infer(chain, UNICORN, samples(1), templates=tmp_path)


def test_an_override_may_include_a_file_outside_the_templates(chain, tmp_path):
    name = "firmware/ports/unicorn.c"
    port = tmp_path / "templates" / name
    port.parent.mkdir(parents=True)
    port.write_text(f'#include "../../../board.h"\n{templating.find(name).read_text()}')
    (tmp_path / "board.h").touch()
    infer(chain, UNICORN, samples(1), templates=tmp_path / "templates")
    (tmp_path / "board.h").write_text("#error read again")
    with pytest.raises(BuildError, match="read again"):
        infer(chain, UNICORN, samples(1), templates=tmp_path / "templates")


def test_a_module_may_have_more_tensors_than_the_agent_takes(tmp_path):
    sizes = range(1, 41)
    inputs, outputs = ([Buffer(f"{side}{n}", (n,), np.dtype("uint8")) for n in sizes] for side in "xy")
    body = (
        "for (int n = 0; n < 40; n++) for (int i = 0; i <= n; i++)((char *)out[n])[i] = ~((char *)in[n])[i];"
    )
    given = {f"x{n}": np.arange(2 * n, dtype=np.uint8).reshape(2, n) + n for n in sizes}
    result = infer(programs.mapping(tmp_path, body, inputs, outputs), f"{UNICORN}?timeout=none", given)
    for n in sizes:
        np.testing.assert_array_equal(result.fixed[f"y{n}"], ~given[f"x{n}"])


@pytest.mark.parametrize("url", BOARDS[:2])
def test_a_small_memcpy_is_not_a_call(tmp_path, url):
    def instructions(name, load):
        body = f"uint32_t w, s = 0; for (int i = 0; i < 4000; i++) {{ {load}; s = s * 3 + w; }}"
        body += "*(int *)out[0] = s;"
        program = programs.mapping(tmp_path / name, body, prelude="#include <string.h>")
        return infer(program, url, samples(1)).counters["instructions_per_sample"]

    copied = instructions("copied", "memcpy(&w, (uint32_t *)in[0] + i % 16, 4)")
    assert copied <= 1.05 * instructions("loaded", "w = ((uint32_t *)in[0])[i % 16]")


def test_cpp_with_a_static_constructor(tmp_path):
    prelude = "#include <string.h>\nvolatile int seed = 20;\nstruct Gain { int by = seed + 1; } gain;"
    program = programs.mapping(tmp_path, "memset(out[0], gain.by, 64);", prelude=prelude, name="model.cc")
    assert set(infer(program, UNICORN, samples(1)).fixed[Y.name][0]) == {21}


NAMES = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh sqrt rint floor ceil"
MATHS = {name: getattr(np, name) for name in NAMES.split()} | {
    "erf": np.vectorize(math.erf),
    "nearbyint": np.rint,
}


@pytest.mark.parametrize(
    "url",
    [
        board(UNICORN),
        board(UNICORN + GCC),
        *(board(url, pytest.mark.slow) for url in ("qemu://mps3-an547", RISCV)),
    ],
)
def test_float_functions_give_the_same_bits_as_on_the_host(tmp_path, url):
    calls = [*(f"{name}f(x)" for name in MATHS), "powf(x, y)", "powf(x, 3)", "atan2f(x, y)", "x * y + y"]
    body = "float x = ((float *)in[0])[0], y = ((float *)in[0])[1], *r = out[0];"
    body += "".join(f"*r++ = {call};" for call in calls)
    f32 = np.dtype("float32")
    program = programs.mapping(
        tmp_path, body, [Buffer("xy", (2,), f32)], [Buffer("r", (len(calls),), f32)], "#include <math.h>"
    )
    rng = np.random.default_rng(0)
    edges = [0, -0.0, 1, -1, 0.5, 2.5, -3, 65, 1e-30, 1e30, np.inf, -np.inf]
    spread = rng.normal(size=(150, 2)) * 10.0 ** rng.integers(-3, 2, (150, 2))
    # No NaN as y: newlib's pow(-1, NaN) is 1.
    xy = np.array([*spread, *((x, y) for x in [*edges, np.nan] for y in edges)], f32)
    x, y = xy.astype(np.float64).T
    with np.errstate(all="ignore"):
        columns = [*(function(x) for function in MATHS.values()), x**y, x**3, np.atan2(x, y)]
        exact = np.array([*columns, xy[:, 0] * xy[:, 1] + xy[:, 1]], f32).T
    with simulator(program) as run:
        np.testing.assert_array_equal(run(0, {"xy": xy}, False)["r"], exact)
    np.testing.assert_array_equal(infer(program, url, {"xy": xy}).fixed["r"], exact)


@pytest.mark.parametrize("url", [UNICORN, "unicorn://cortex-m7", "unicorn://cortex-m33"])
def test_a_conditional_load_from_a_new_page_leaves_later_instructions_alone(tmp_path, url):
    body = r"""uint32_t loaded, count = 0;
      __asm__ volatile("cmp %1, %1\n itt eq\n ldreq %0, [%2]\n moveq %0, %0\n cmp %1, #1\n b 1f\n nop\n"
                       "1: add %1, %1, #1\n add %1, %1, #1\n add %1, %1, #1"
                       : "=&l"(loaded), "+l"(count) : "l"(table + 3000) : "cc");
      *(char *)out[0] = (char)(count + loaded);"""
    prelude = "#include <stdint.h>\nstatic const uint32_t table[6000] = {[3000] = 10};"
    program = programs.mapping(tmp_path, body, prelude=prelude)
    assert infer(program, url, samples(1)).fixed[Y.name][0, 0] == 13
