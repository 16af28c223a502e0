"""A module's inputs and outputs, gathered from all that an archive says, and paired with a model's."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from regression.core import pairing
from regression.core.errors import DataError
from regression.core.result import TensorSpec
from regression.formats.axes import squeezed
from regression.formats.mlf import csource, dtypes, schema
from regression.formats.mlf.header import Header, without_comments
from regression.formats.mlf.program import Buffer, Entry
from regression.formats.mlf.view import Contents, Module, Port

if TYPE_CHECKING:
    from regression.formats.mlf.graph_json import ExecutorGraph

_RELAY_TENSOR = r"Tensor\[\(([^()]*)\), (\w+)\]"
_ADVICE = "Name the model that the archive was compiled from."
_UNNAMED_OUTPUT = re.compile(r"output_?\d*")


class Signature(NamedTuple):
    """The arguments of the entry function, in order. Old archives leave much of each unsaid."""

    inputs: list[Port]
    outputs: list[Port]


def sized(name: str, shape: Sequence[int] | None, dtype: str | None) -> Port:
    """A port whose size follows from its shape and type."""
    return Port(name, dtype, math.prod(shape or ()) * dtypes.from_name(dtype).itemsize, tuple(shape or ()))


def entry_of(module: Module) -> Entry:
    """The module under its own names. A tensor of unknown size gets the bytes of all inputs and outputs."""

    def buffer(port: Port) -> Buffer:
        dtype = dtypes.from_name(port.dtype or "uint8")
        size = module.io_bytes if port.size_bytes is None else port.size_bytes
        return Buffer(port.name, (-(-size // dtype.itemsize),) if port.shape is None else port.shape, dtype)

    inputs, outputs = (tuple(map(buffer, side)) for side in declared(module))
    return Entry(module.name, inputs, outputs, tuple(map(_traced, module.own.traced if module.own else ())))


def _traced(tensor: schema.SidecarTensor) -> Buffer:
    if tensor.order is not None and sorted(tensor.order) != list(range(len(tensor.shape))):
        raise DataError(f"{schema.SIDECAR} gives {tensor.name!r} an order that does not fit its shape.")
    order = None if tensor.order is None else tuple(tensor.order)
    return Buffer(tensor.name, tuple(tensor.shape), dtypes.from_name(tensor.dtype), order)


def declared(module: Module, model_inputs: Sequence[str] = ()) -> Signature:
    """`model_inputs` tells inputs from weights where only the Relay text lists them."""
    if own := module.own:
        return Signature(
            *([sized(t.name, t.shape, t.dtype) for t in side] for side in (own.inputs, own.outputs))
        )
    if module.arguments:
        found = [sized(port.name, port.shape, port.dtype) for port in next(iter(module.arguments.values()))]
        return Signature(found[:-1], found[-1:])
    if module.graph:
        return of_graph(module, module.graph)
    relay = _relay(module.text or "")
    if module.header and "outputs" in module.header.structs:
        return _of_header(module, module.header, relay)
    return _of_c_metadata(module) or _of_relay(module, relay, model_inputs)


def ports(module: Module, side: str) -> dict[str, Port]:
    """The "inputs" or "outputs": as the metadata lists them, or where it does not, as the other files do."""
    listed: dict[str, Port] = getattr(module, side)
    if module.own or (not listed and (module.arguments or module.graph or module.header)):
        return {port.name: port for port in getattr(declared(module), side)}
    return listed


def of_graph(module: Module, graph: ExecutorGraph) -> Signature:
    """An input is an argument that is no parameter, whether in the parameter file or linked in."""

    def port(name: str, entry: int) -> Port:
        return sized(name, graph.entries[entry].shape, graph.entries[entry].dtype.name)

    weights = set(module.parameters)
    if module.code.defines("_lookup_linked_param"):
        weights.update(re.findall(r"__tvm_param__(\w+)", module.code.text))
    return Signature(
        [port(name, entry) for name, entry in graph.arguments.items() if name not in weights],
        [port(f"output{index}", entry) for index, entry in enumerate(graph.heads)],
    )


def _relay(text: str) -> Signature:
    """The parameters of `@main`, weights among them, and its results where the text gives their types."""

    def slot(name: str, dimensions: str, dtype: str) -> Port:
        if dtype not in dtypes.NAMES or re.search(r"[?\[]", dimensions):
            return Port(name)
        return sized(name, [int(each) for each in re.findall(r"\b\d{1,12}", dimensions)], dtype)

    line = re.search(r"^(?:def @main|fn ?)\(.*", text, re.MULTILINE)
    parameter = rf"%([^\s%]{{1,500}})[^%\[]{{0,500}}?: {_RELAY_TENSOR}"
    parameters, _, results = without_comments(line[0] if line else "").partition(") -> ")
    return Signature(
        [slot(*each) for each in re.findall(parameter, parameters)],
        [slot(f"output{index}", *each) for index, each in enumerate(re.findall(_RELAY_TENSOR, results))],
    )


def _same_name(first: str, second: str) -> bool:
    """TVM replaces punctuation in C, and prints a `v` before a Relay name that starts with no letter."""
    plain = [re.sub(r"^v(?![A-Za-z])", "", csource.sanitize(name)) for name in (first, second)]
    return plain[0] == plain[1]


def _completed(slot: Port, ports: dict[str, Port], *names: str) -> Port:
    """With the type and size from the metadata, which knows it by one of `names`."""
    port = next((p for name in names for p in ports.values() if _same_name(p.name, name)), None)
    if port is None or slot.size_bytes is not None:
        return slot
    return slot._replace(dtype=dtypes.from_name(port.dtype).name, size_bytes=port.size_bytes)


def _of_header(module: Module, header: Header, relay: Signature) -> Signature:
    inputs, outputs = [], []
    for member in header.structs.get("inputs", ()):
        typed = next((each for each in relay.inputs if _same_name(each.name, member)), Port(member))
        inputs.append(_completed(typed._replace(name=member), module.inputs, member))
    members = header.structs["outputs"]
    results = relay.outputs if len(relay.outputs) == len(members) else [Port("")] * len(members)
    for index, (member, typed) in enumerate(zip(members, results, strict=True)):
        names = (member, f"output{index}", *(module.outputs if len(members) == 1 else ()))
        outputs.append(_completed(typed._replace(name=member), module.outputs, *names))
    return Signature(inputs, outputs)


def _of_c_metadata(module: Module) -> Signature | None:
    """Packed AOT archives from TVM 0.9 on describe their tensors in a C table."""
    table = next((t for t in module.code.sources.values() if f'"{module.prefix}" /* mod_name*/' in t), "")
    shapes = dict(re.findall(r"(kTvmgenMetadata_\w+_shape)\[\d+\] = \{([^}]*)\}", table))
    found: dict[str, list[Port]] = {"inputs": [], "outputs": []}
    row = r'"(.*)" /\* name\*/,\s*(kTvmgenMetadata_(inputs|outputs)_\d+_shape),[^{]*\{(\d+), (\d+), (\d+)\}'
    for name, shape, side, *kind in re.findall(row, table):
        extents = [int(each) for each in re.findall(r"\d+", shapes.get(shape, ""))]
        found[side].append(sized(name, extents, dtypes.from_dlpack(*map(int, kind)).name))
    return Signature(**found) if found["outputs"] else None


def inner_function(module: Module) -> str | None:
    names = (f"{module.prefix}___tvm_main__", f"{module.prefix}_run_model")
    return next((name for name in names if module.code.defines(name)), None)


def is_packed(parameters: Sequence[str]) -> bool:
    return any("num_args" in each for each in parameters)


def argument_count(module: Module) -> int:
    """How many buffers the entry function takes, pools included; 0 if the code does not show it."""
    code, inner = module.code, inner_function(module) or ""
    for function in (f"{module.prefix}_run", inner):
        if is_packed(code.functions.get(function, ())):
            indices = re.findall(r"\bargs\)?\[(\d{1,4})\]", code.body(function))
            if indices:
                return max(map(int, indices)) + 1
    parameters = code.functions.get(inner, ())
    return 0 if is_packed(parameters) else len(parameters)


def _of_relay(module: Module, relay: Signature, model_inputs: Sequence[str]) -> Signature:
    names = list(module.inputs) or model_inputs
    inputs = [each for each in relay.inputs if any(_same_name(each.name, name) for name in names)]
    count = argument_count(module)
    if not names or len(inputs) != len(names):
        # Frontends list a model's inputs before its weights.
        wanted = len(names) or max(count - (len(relay.outputs) or 1), 1)
        inputs = relay.inputs[:wanted] if len(relay.inputs) >= wanted else [Port(n) for n in names]
        inputs = inputs or [Port(f"input{index}") for index in range(wanted)]
    unnamed = [Port(f"output{index}") for index in range(len(module.outputs) or max(count - len(inputs), 1))]
    single = list(module.outputs) if len(module.outputs) == 1 else []
    return Signature(
        [_completed(each, module.inputs, each.name) for each in inputs],
        [_completed(each, module.outputs, each.name, *single) for each in relay.outputs or unnamed],
    )


def fitting(
    contents: Contents, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[Module, Entry]:
    """The one module that has a model's inputs and outputs, under the model's names and shapes."""
    found, problems = [], []
    for module in contents.modules.values():
        try:
            found.append((module, _fitted(module, inputs, outputs)))
        except DataError as error:
            problems.append(error)
    if not found:
        raise problems[0]
    if len(found) > 1:
        names = [module.name for module, _ in found]
        raise DataError(f"its modules {names} all fit the model. Export the one to be tested by itself.")
    return found[0]


def _fitted(module: Module, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Entry:
    slots = declared(module, [spec.name for spec in inputs])
    entry = Entry(module.name, _pair(slots.inputs, inputs, "input"), _pair(slots.outputs, outputs, "output"))
    # `io_size_bytes` can overstate, so it is only a bound.
    needed = sum(spec.nbytes for spec in (*inputs, *outputs))
    if any(slot.size_bytes is None for side in slots for slot in side) and needed > module.io_bytes:
        raise DataError(
            f"the archive has {module.io_bytes} bytes of inputs and outputs, the model {needed}. {_ADVICE}"
        )
    return entry


def _pair(slots: Sequence[Port], specs: Sequence[TensorSpec], side: str) -> tuple[Buffer, ...]:
    """The model's tensor for each slot: by name, or by position where names say nothing."""
    listing = f"the archive's {side}s are {[s.name for s in slots]} and the model's {[s.name for s in specs]}"
    if len(slots) != len(specs):
        raise DataError(f"{listing}. {_ADVICE}")
    by_name = {spec.name: spec for spec in specs}
    named = pairing.pair((slot.name for slot in slots), by_name)
    rest = [slot for slot in slots if slot.name not in named]
    if len(rest) > 1 and not all(_UNNAMED_OUTPUT.fullmatch(slot.name) for slot in rest):
        raise DataError(f"{listing}, and these cannot be paired by name. Compile it with the model's names.")
    paired = pairing.pair((slot.name for slot in slots), by_name, by_position=True)
    if len(paired) != len(slots):
        raise DataError(f"{listing}, and a name appears twice. {_ADVICE}")
    for slot in slots:
        _check(slot, by_name[paired[slot.name]], side)
    return tuple(Buffer(*by_name[paired[slot.name]]) for slot in slots)


def _check(slot: Port, spec: TensorSpec, side: str) -> None:
    theirs, ours = squeezed(slot.shape or ()), squeezed(spec.shape)
    is_transposed = theirs != ours and sorted(theirs) == sorted(ours)
    if (
        is_transposed
        or slot.dtype not in (None, spec.dtype.name)
        or slot.size_bytes not in (None, spec.nbytes)
    ):
        shape = "" if slot.shape is None else f" {list(slot.shape)}"
        raise DataError(
            f"the archive's {side} {slot.name!r} is {slot.dtype}{shape} ({slot.size_bytes} bytes), and the "
            f"model's {spec.name!r} is {spec.dtype} {list(spec.shape)} ({spec.nbytes} bytes). {_ADVICE}"
        )
