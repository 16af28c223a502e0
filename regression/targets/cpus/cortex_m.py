"""Arm's Cortex-M."""

from __future__ import annotations

from regression.targets.cpus.family import EMULATED_STACK, Core, DebianProgram, Family, M, Machine, Memory

# Bits of the Configurable Fault Status Register, the most telling first.
_CAUSES = {
    25: "a division by zero",
    24: "an unaligned access",
    16: "an undefined instruction",
    19: "an instruction for a unit that the core lacks or has off",
    17: "a jump to an address that is not Thumb code",
    0: "a jump outside its code",
    8: "a jump outside its code",
    1: "an access outside its memory, or a write to flash",
    9: "an access outside its memory",
    10: "a write outside its memory",
}
# zig's features, then GCC's FPU. zig ignores `-mfpu`, and with no features it uses software floats.
_CORES = {
    "cortex-m0": ("cortex_m0", None),
    "cortex-m0plus": ("cortex_m0plus", None),
    "cortex-m3": ("cortex_m3", None),
    "cortex-m4": ("cortex_m4+vfp4d16sp", "fpv4-sp-d16"),
    "cortex-m7": ("cortex_m7+fp_armv8d16", "fpv5-d16"),
    "cortex-m33": ("cortex_m33+dsp+fp_armv8d16sp", "fpv5-sp-d16"),
    "cortex-m55": ("cortex_m55+mve_fp+fp_armv8d16", "auto"),
    "cortex-m85": ("cortex_m85+mve_fp+fp_armv8d16", "auto"),
}


def _fault(status: int) -> str:
    return next(
        (text for bit, text in _CAUSES.items() if status >> bit & 1), f"a hard fault (CFSR {status:#x})"
    )


def _core(name: str, features: str, fpu: str | None) -> Core:
    abi = "eabihf" if fpu else "eabi"
    gcc = ["-mthumb", f"-mcpu={name}", f"-mfloat-abi={'hard' if fpu else 'soft'}"]
    gcc += [f"-mfpu={fpu}"] if fpu and fpu != "auto" else []
    # A strided loop that LLVM turned into Helium gather loads gave wrong values on QEMU's AN547, and it is
    # not known which of the two is wrong. Explicit intrinsics are not affected.
    workarounds = ("-mllvm", "-enable-arm-maskedgatscat=false") if fpu == "auto" else ()
    # LLVM's search for pre-indexed loads doubles the compile time of unrolled kernels and saves nothing.
    tuning = () if fpu == "auto" else ("-mllvm", "-lsr-preferred-addressing-mode=none")
    library = "cortex-m4" if fpu else None
    return Core(("thumb", abi, features), tuple(gcc), f"arm-none-{abi}", workarounds, tuning, library)


# Each machine uses its largest RAM. The AN547 boots from a small memory, so its code is in DDR. Under
# `-icount shift=0` an instruction takes 1 ns, and SysTick runs at 25 MHz (32 MHz on the AN547).
_MACHINES = [
    Machine("cortex-m4", Memory(0, 4 * M, 0x2100_0000, 16 * M, EMULATED_STACK), 40, "mps2-an386"),
    Machine("cortex-m7", Memory(0, 4 * M, 0x6000_0000, 16 * M, EMULATED_STACK), 40, "mps2-an500"),
    Machine(
        "cortex-m55",
        Memory(0x6000_0000, 128 * M, 0x7000_0000, 256 * M, EMULATED_STACK, 0),
        31.25,
        "mps3-an547",
    ),
]

FAMILY = Family(
    elf_machine="EM_ARM",
    cores={name: _core(name, *each) for name, each in _CORES.items()},
    gcc=DebianProgram("arm-none-eabi-gcc", "gcc-arm-none-eabi libnewlib-arm-none-eabi"),
    startup="startup.c",
    fault=_fault,
    unicorn_cores=("cortex-m4", "cortex-m7", "cortex-m33"),
    unicorn_header="cortex_m/emulated.h",
    qemu=DebianProgram("qemu-system-arm", "qemu-system-arm"),
    qemu_machines={machine.qemu_name: machine for machine in _MACHINES},
    qemu_port="ports/qemu.c",
)
