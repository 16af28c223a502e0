"""The exporter: plans to a Model Library Format archive."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regression.core import templating
from regression.core.errors import SettingsError, UnsupportedInModelLibraryFormatError, suggest
from regression.formats.mlf import csource, files, params, porting, schema
from regression.toolchains.builtin.codegen import graph_executor, lowering, routine, targets, user_files
from regression.toolchains.builtin.codegen.plan import ModulePlan, Value
from regression.toolchains.builtin.codegen.routine import CompiledKernel, Routine

_HOST = "codegen/host"
_CPU = 1


@dataclass(frozen=True)
class ArchiveOptions:
    """`interface` matters to the AOT executor alone, and `executor` to the full-model style alone."""

    style: str = "full-model"
    executor: str = "aot"
    interface: str = "c"
    target: str = "c"
    version: int = 7

    def __post_init__(self) -> None:
        for key, known in (
            ("style", ("full-model", "operator")),
            ("executor", ("aot", "graph")),
            ("interface", ("c", "packed")),
            ("version", (7, 5)),
        ):
            if (given := getattr(self, key)) not in known:
                raise SettingsError(
                    f"{given!r} is no {key} to export. {suggest(str(given), map(str, known))}"
                )
        if self.kind not in ("c", "llvm"):
            raise UnsupportedInModelLibraryFormatError(
                f"The target {self.target!r} has no form in Model Library Format, which holds code for CPUs "
                "only. Use 'c' or 'llvm'."
            )

    @property
    def kind(self) -> str:
        return self.target.strip().partition(" ")[0]

    @property
    def convention(self) -> str:
        """How the archive is called: "c", "packed", "graph" or "operator"."""
        if self.style == "operator":
            return "operator"
        return self.interface if self.executor == "aot" else "graph"


def write_archive(plans: Sequence[ModulePlan], path: Path, options: ArchiveOptions | None = None) -> None:
    """Write one module for each plan."""
    chosen = options or ArchiveOptions()
    _check(plans, chosen)
    date = files.export_time()
    modules = [_ModuleWriter(plan, chosen) for plan in plans]
    users = (call.user for plan in plans for call in plan.calls if call.user)
    found, user_sources = user_files.collect(users, plans[0].name)
    # A program can have only one system library, so the first module lists the functions of all.
    table = [symbol for module in modules for symbol in module.packed]
    for module in modules:
        found |= module.files(table if module is modules[0] else [])
    if chosen.convention != "c":
        found |= porting.headers("include", "runtime/include")
    described = {
        module.plan.name: module.metadata() | {"export_datetime": date.strftime(schema.DATE_FORMAT)}
        for module in modules
    }
    nested = chosen.version == 7 and chosen.style == "full-model"
    metadata = {"modules": described} if nested else described[plans[0].name]
    found[files.METADATA] = schema.dump_json({"version": chosen.version, **metadata})
    sidecar = schema.Sidecar(modules=[module.interface() for module in modules], user_sources=user_sources)
    found[schema.SIDECAR] = schema.dump_json(sidecar.to_dict())
    files.save(found, Path(path), date)


def _check(plans: Sequence[ModulePlan], options: ArchiveOptions) -> None:
    if not plans:
        raise UnsupportedInModelLibraryFormatError(
            "There is no module to export: nothing runs on the device."
        )
    if len(plans) > 1 and (options.version != 7 or options.style == "operator"):
        raise UnsupportedInModelLibraryFormatError(
            f"{len(plans)} modules need version 7 and the full-model style. Export them one by one instead."
        )
    for plan in plans:
        if options.convention == "graph" and any(
            each.reset_byte is not None for each in plan.values.values()
        ):
            raise UnsupportedInModelLibraryFormatError(
                f"Module {plan.name!r} keeps a state between runs, which the graph executor cannot hold. "
                "Export it for the AOT executor."
            )
        if not re.fullmatch(r"\w{1,100}", plan.name, re.ASCII):
            raise SettingsError(
                f"The module name {plan.name!r} becomes part of C names. Use letters, digits and underscores."
            )
    if len({plan.name.lower() for plan in plans}) < len(plans):
        raise SettingsError("Module names are lower-cased in C, so they must differ in more than case.")


class _ModuleWriter:
    """The files and metadata of one plan. `packed` holds the routine behind each function of the table."""

    def __init__(self, plan: ModulePlan, options: ArchiveOptions) -> None:
        self.plan, self._options = plan, options
        self._prefix = f"tvmgen_{plan.name.lower()}"
        self._is_aot = options.convention in ("c", "packed")
        self._kernels, self._library = self._lower()
        self._main = Routine(plan, self._kernels) if self._is_aot else None
        self._graph = (
            graph_executor.GraphWriter(plan, self._prefix) if options.convention == "graph" else None
        )
        singles = self._graph.functions if self._graph else {}
        if options.convention == "operator":
            singles = {str(call.function): graph_executor.alone(plan, call) for call in plan.calls}
        self.packed = {name: (each, Routine(each, self._kernels)) for name, each in singles.items()}

    def _lower(self) -> tuple[dict[str, CompiledKernel], bytes]:
        # Where a packed function takes the public name, the kernel behind it needs another.
        suffix = "" if self._is_aot else "_kernel"
        used = {str(call.function) for call in self.plan.calls if routine.is_generated(call)}
        symbols = {name: f"{self._prefix}_{name}{suffix}" for name in self.plan.functions if name in used}
        functions = {symbol: self.plan.functions[name] for name, symbol in symbols.items()}
        if self._options.kind == "llvm" and functions:
            library, workspaces = lowering.lower_llvm(functions, targets.llvm(self._options.target))
        else:
            library, workspaces = lowering.lower_c(functions)
        return {name: CompiledKernel(symbol, workspaces[symbol]) for name, symbol in symbols.items()}, library

    def files(self, table: Sequence[str]) -> dict[str, bytes]:
        name, options = self.plan.name, self._options
        stem = "lib" if options.style == "operator" else f"{name}_lib"
        entry = self._entry(table).encode()
        if options.kind == "llvm" and self._kernels:
            found = {f"{_HOST}/lib/{stem}0.o": self._library, f"{_HOST}/src/{stem}1.c": entry}
        else:
            found = {f"{_HOST}/src/{stem}0.c": entry, f"{_HOST}/src/{stem}1.c": self._library}
        if options.style == "operator":
            return found | {f"src/tir-{_CPU}.txt": self.plan.text.encode()}
        found[f"src/{name}.relay" if options.version == 7 else "src/relay.txt"] = self.plan.text.encode()
        found[f"parameters/{name}.params"] = params.encode(self._graph.parameters if self._graph else {})
        if self._graph:
            graph_file = f"{name}.graph" if options.version == 7 else "graph.json"
            found[f"executor-config/graph/{graph_file}"] = schema.dump_json(self._graph.graph)
        if options.convention == "c":
            found[f"{_HOST}/include/tvmgen_{name}.h"] = self._render("mlf/header.h.j2").encode()
        return found

    def _render(self, template: str, **context: Any) -> str:
        plan = self.plan
        members = csource.identifiers([*plan.inputs, *plan.outputs], taken=["workspace"])
        ports = [
            {"member": member, "name": csource.string(value.name), "value": value}
            for member, value in zip(members, self._values(*plan.inputs, *plan.outputs), strict=True)
        ]
        inputs, outputs = ports[: len(plan.inputs)], ports[len(plan.inputs) :]
        shared = {"name": plan.name, "prefix": self._prefix, "main": self._main}
        return templating.render(template, inputs=inputs, outputs=outputs, **shared, **context)

    def _entry(self, table: Sequence[str]) -> str:
        constants = self._main.constants if self._main else {}
        # The table starts with its length: one byte in TVM 0.8, which wrote version 5, and later two.
        width = 1 if self._options.version == 5 else 2
        if len(table) >= 256**width:
            raise UnsupportedInModelLibraryFormatError(
                f"{len(table)} functions do not fit the function table of version {self._options.version}."
            )
        return self._render(
            "mlf/entry.c.j2",
            convention=self._options.convention,
            prototypes=self._prototypes(),
            has_user_code=any(call.user for call in self.plan.calls),
            guard_bytes=routine.GUARD_BYTES,
            constants=[csource.constant(symbol, data) for symbol, data in constants.items()],
            packed=self.packed,
            table=table,
            table_length=csource.string(len(table).to_bytes(width, "little")),
        )

    def _prototypes(self) -> dict[str, int]:
        """The number of pointers that each function takes, scratch included."""
        counts: dict[str, int] = {}
        for call in self.plan.calls:
            if routine.is_generated(call):
                counts[self._kernels[str(call.function)].symbol] = len(call.inputs) + len(call.outputs) + 1
            if call.user:
                count = len(call.user_inputs) + len(call.outputs) + 1
                if counts.setdefault(call.user.symbol, count) != count:
                    raise SettingsError(
                        f"Kernel {call.user.symbol} would take {count} arguments at node {call.node!r} and "
                        f"{counts[call.user.symbol]} at another. Write one function for each."
                    )
        return counts

    def _values(self, *names: str) -> list[Value]:
        return [self.plan.values[name] for name in names]

    def interface(self) -> schema.SidecarModule:
        return schema.SidecarModule(
            name=self.plan.name,
            inputs=[_tensor(value) for value in self._values(*self.plan.inputs)],
            outputs=[_tensor(value) for value in self._values(*self.plan.outputs)],
            traced=[_tensor(value) for value in (self._main.traced if self._main else [])],
            has_state=bool(self._main and self._main.resets),
        )

    def metadata(self) -> dict[str, Any]:
        options = self._options
        target = options.target if "-keys=" in options.target else f"{options.target} -keys=cpu"
        is_operator = options.style == "operator"
        return {
            "model_name": self.plan.name,
            "style": options.style,
            "executors": [] if is_operator else [options.executor],
            "target": [target] if options.version == 7 else {str(_CPU): target},
            "memory": self._arguments() if is_operator else self._memory(),
        }

    def _arguments(self) -> dict[str, Any]:
        return {
            str(call.function): [
                {"input_binding": v.name, "dtype": v.dtype.name, "shape": v.shape, "size_bytes": v.nbytes}
                for v in self._values(*call.inputs, *call.outputs)
            ]
            for call in self.plan.calls
        }

    def _memory(self) -> dict[str, Any]:
        if self._graph:
            functions = {symbol: each.workspace_bytes for symbol, (_, each) in self.packed.items()}
            workspace = self._graph.workspace_bytes + max(functions.values(), default=0)
            memory = self._functions(functions, workspace, self._graph.parameters)
            return {"functions": memory, "sids": self._graph.sids}
        assert self._main is not None
        functions = dict(self._kernels.values())
        for user in (call.user for call in self.plan.calls if call.user):
            functions[user.symbol] = max(functions.get(user.symbol, 0), user.scratch_bytes)
        return {"functions": self._functions(functions, self._main.workspace_bytes, self._main.constants)}

    def _functions(
        self, functions: Mapping[str, int], workspace: int, constants: Mapping[str, Any]
    ) -> dict[str, Any]:
        sides = {"inputs": self._values(*self.plan.inputs), "outputs": self._values(*self.plan.outputs)}
        main: dict[str, Any] = {
            "device": _CPU,
            "workspace_size_bytes": workspace,
            "constants_size_bytes": sum(data.nbytes for data in constants.values()),
            "io_size_bytes": sum(value.nbytes for values in sides.values() for value in values),
        }
        if self._options.version == 7:
            for side, values in sides.items():
                main[side] = {v.name: {"dtype": v.dtype.name, "size": v.nbytes} for v in values}
        operators = [
            {"function_name": symbol, "workspace": [{"device": _CPU, "workspace_size_bytes": size}]}
            for symbol, size in functions.items()
        ]
        return {"main": [main], "operator_functions": operators}


def _tensor(value: Value) -> schema.SidecarTensor:
    return schema.SidecarTensor(
        name=value.name,
        shape=[int(extent) for extent in value.shape],
        dtype=value.dtype.name,
        order=None if value.order is None else list(value.order),
        quantization=value.quantization.to_json() if value.quantization else None,
    )
