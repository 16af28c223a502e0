"""A plan as C statements over `inputs[]`, `outputs[]`, constants and one `workspace`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from regression.core.result import Array
from regression.formats.mlf import csource
from regression.model.kernels import UserCode
from regression.toolchains.builtin.codegen import memory, user_files
from regression.toolchains.builtin.codegen.plan import Call, ModulePlan

GUARD_BYTES = 32


class CompiledKernel(NamedTuple):
    symbol: str
    workspace_bytes: int


def is_generated(call: Call) -> bool:
    """Whether the generated function runs in any stage."""
    return call.user is None or user_files.condition(call.user.stages) is not None


def reads(call: Call) -> tuple[str, ...]:
    """What any variant of the call reads."""
    return (*(call.inputs if is_generated(call) else ()), *call.user_inputs)


class Routine:
    """The `statements` of one run, with its `workspace_bytes` and `constants`. `resets` fill the states.

    `traced` lists values by the index that the trace callback is given. `_address` holds a C expression for
    each value that owns its bytes.

    What a user's kernel writes always lies in the workspace between guards. If it is an output of the module,
    it is copied to the caller afterwards, since there is no room for guards around the caller's buffer.
    """

    def __init__(self, plan: ModulePlan, kernels: Mapping[str, CompiledKernel]) -> None:
        self._plan, self._kernels = plan, kernels
        self._guarded = {name for call in plan.calls if call.user for name in call.outputs}
        self._address = {name: f"inputs[{index}]" for index, name in enumerate(plan.inputs)}
        self.constants: dict[str, Array] = {}
        self._scratch: list[str] = []
        self._states = [name for name, value in plan.values.items() if value.reset_byte is not None]
        self.traced = [value for value in plan.values.values() if value.traced]
        self._traces: dict[str, list[int]] = defaultdict(list)
        for index, value in enumerate(self.traced):
            self._traces[plan.root(value.name)].append(index)
        self._place_constants()
        self.statements = [line for name in self._address for line in self._trace(name)]
        copied = self._place_outputs()
        self.workspace_bytes = self._place_workspace(copied)
        for call, scratch in zip(plan.calls, self._scratch, strict=True):
            self.statements += self._call(call, scratch)
            for name in call.outputs:
                self.statements += self._trace(name)
        for index, name in copied.items():
            self.statements.append(f"tvmgen_copy(outputs[{index}], {self._sized(name)});")
        self.resets = [f"tvmgen_fill({self._sized(n)}, {plan.values[n].reset_byte});" for n in self._states]

    def _place_constants(self) -> None:
        plan = self._plan
        used = [*(name for call in plan.calls for name in reads(call)), *plan.outputs, *self._traces]
        symbols: dict[bytes, str] = {}
        for name in dict.fromkeys(plan.root(each) for each in used):
            value = plan.values[name]
            if value.data is not None:
                data = value.data.astype(value.dtype, copy=False)
                symbol = symbols.setdefault(data.tobytes(), f"constant_{len(symbols)}")
                self.constants.setdefault(symbol, data)
                self._address[name] = f"(void *){symbol}.bytes"

    def _place_outputs(self) -> dict[int, str]:
        """Kernels write straight into the caller's buffers. Returns the outputs that need a copy instead."""
        copied = {}
        for index, name in enumerate(self._plan.root(each) for each in self._plan.outputs):
            if name in self._address or name in self._guarded:
                copied[index] = name
            else:
                self._address[name] = f"outputs[{index}]"
        return copied

    def _place_workspace(self, copied: Mapping[int, str]) -> int:
        plan = self._plan
        first = {name: step for step, call in enumerate(plan.calls) for name in call.outputs}
        last = first | {plan.root(n): step for step, call in enumerate(plan.calls) for n in reads(call)}
        first |= dict.fromkeys(self._states, 0)
        last |= dict.fromkeys([*copied.values(), *self._states], len(plan.calls))
        margins = {name: GUARD_BYTES * (name in self._guarded) for name in first if name not in self._address}
        blocks = [
            memory.Block(plan.values[name].nbytes + 2 * margin, first[name], last[name])
            for name, margin in margins.items()
        ]
        blocks += [
            memory.Block(self._scratch_bytes(call), step, step) for step, call in enumerate(plan.calls)
        ]
        offsets, size = memory.pack(blocks)
        for (name, margin), offset in zip(margins.items(), offsets, strict=False):
            self._address[name] = f"workspace + {offset + margin}"
        self._scratch = [f"workspace + {offset}" if size else "0" for offset in offsets[len(margins) :]]
        return size

    def _scratch_bytes(self, call: Call) -> int:
        generated = self._kernels[str(call.function)].workspace_bytes if is_generated(call) else 0
        return max(generated, call.user.scratch_bytes + 2 * GUARD_BYTES if call.user else 0)

    def _pointers(self, *names: str) -> str:
        return ", ".join(self._address[self._plan.root(name)] for name in names)

    def _sized(self, name: str) -> str:
        return f"{self._pointers(name)}, {self._plan.values[name].nbytes}u"

    def _trace(self, name: str) -> list[str]:
        return [f"if (trace) trace({index}u, {self._sized(name)});" for index in self._traces.get(name, ())]

    def _call(self, call: Call, scratch: str) -> list[str]:
        comment = [f"/* {csource.string(call.node)} */"] if call.node else []
        if call.user is None:
            return [*comment, self._generated(call, scratch)]
        user = list(self._user(call, call.user, f"{scratch} + {GUARD_BYTES}"))
        if condition := user_files.condition(call.user.stages):
            return [*comment, f"#if {condition}", *user, "#else", self._generated(call, scratch), "#endif"]
        return [*comment, *user]

    def _generated(self, call: Call, scratch: str) -> str:
        arguments = self._pointers(*call.inputs, *call.outputs)
        return f"if ({self._kernels[str(call.function)].symbol}({arguments}, {scratch})) return -1;"

    def _user(self, call: Call, user: UserCode, scratch: str) -> Iterator[str]:
        plan, inputs = self._plan, call.user_inputs
        written = [(f"output {n!r}", self._pointers(n), plan.values[n].nbytes) for n in call.outputs]
        written.append(("scratch", scratch, user.scratch_bytes))
        variables = [n for n in inputs if plan.values[plan.root(n)].data is None and n not in self._states]
        sums = [f"tvmgen_checksum({self._sized(name)})" for name in variables]
        arguments = self._pointers(*inputs, *call.outputs)
        faults = [(f"{user.symbol}({arguments}, {scratch})", "returned a status other than 0")]
        for label, start, size in written:
            faults.append(
                (f"!tvmgen_is_intact({start} - GUARD_BYTES)", f"wrote before the start of its {label}")
            )
            faults.append(
                (f"!tvmgen_is_intact({start} + {size})", f"wrote past the {size} bytes of its {label}")
            )
        for index, name in enumerate(variables):
            faults.append((f"tvmgen_sum{index} != {sums[index]}", f"changed its input {name!r}"))
        yield "{"
        yield from (f"  uint32_t tvmgen_sum{index} = {each};" for index, each in enumerate(sums))
        yield "  guard_seed++;"
        yield from (f"  tvmgen_set_guards({start}, {size}u);" for _, start, size in written)
        for test, problem in faults:
            message = csource.string(f"kernel {user.symbol} of node {call.node!r} {problem}")
            yield f"  if ({test})"
            yield f"    return tvmgen_fail({message});"
        yield "}"
