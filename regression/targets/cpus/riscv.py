"""32-bit RISC-V, in machine mode."""

from __future__ import annotations

from regression.targets.cpus.family import EMULATED_STACK, Core, DebianProgram, Family, M, Machine, Memory

# By the value of `mcause`.
_CAUSES = {
    0: "a jump to an unaligned address",
    1: "a jump outside its code",
    2: "an undefined instruction",
    3: "a breakpoint",
    4: "an unaligned access",
    5: "a read outside its memory",
    6: "an unaligned access",
    7: "a write outside its memory, or to flash",
    11: "a system call",
}


def _fault(cause: int) -> str:
    if cause >> 31:
        return f"an interrupt that has no handler (mcause {cause:#x})"
    return _CAUSES.get(cause, f"a trap (mcause {cause:#x})")


# With no BIOS the machine starts at the bottom of its RAM, whose first part stands in for flash. The cycle
# counter counts instructions under `-icount shift=0`.
_VIRT = Machine(
    "rv32imac",
    Memory(0x8000_0000, 128 * M, 0x9000_0000, 256 * M, EMULATED_STACK),
    qemu_name="virt",
    qemu_options=("-cpu", "rv32,f=off,d=off", "-m", "512M", "-bios", "none"),
)

FAMILY = Family(
    elf_machine="EM_RISCV",
    cores={
        "rv32imac": Core(
            ("riscv32", "", "generic_rv32+m+a+c"), ("-march=rv32imac", "-mabi=ilp32"), "riscv32-unknown-elf"
        )
    },
    gcc=DebianProgram(
        "riscv64-unknown-elf-gcc",
        "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf",
        ("--specs=picolibc.specs",),
    ),
    startup="riscv/startup.c",
    fault=_fault,
    unicorn_cores=("rv32imac",),
    unicorn_header="riscv/emulated.h",
    qemu=DebianProgram("qemu-system-riscv32", "qemu-system-misc"),
    qemu_machines={"virt-rv32": _VIRT},
    qemu_port="riscv/qemu.c",
    thread_local=True,
)
