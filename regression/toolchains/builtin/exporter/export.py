"""Exporting Relax modules, ONNX files and TIR functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from regression.core import files
from regression.core.errors import SettingsError
from regression.model import Model
from regression.model.kernels import load as load_kernels
from regression.toolchains.builtin.toolchain import require_tvm


def export(
    source: Any,
    path: str | PathLike[str],
    *,
    name: str = "default",
    style: str | None = None,
    executor: str = "aot",
    interface: str = "c",
    target: Any = "c",
    version: int = 7,
    shapes: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    kernels: Mapping[str, Any] | None = None,
) -> Path:
    """Write `source` as a Model Library Format archive, and return its path.

    `source` is a static-shape Relax module or function, the path of an ONNX file, a TIR function or module,
    or a `regression.Model`, whose integer graph is exported with one module for each device segment.
    `style` is "operator" for TIR and else "full-model". `executor` is "aot" or "graph", `interface` "c" (with
    a header) or "packed", `target` "c" or "llvm" with its options, and `version` 7 or 5.

    `shapes` fixes the inputs of an ONNX file, `params` binds inputs to constants, and `kernels` maps nodes to
    `[kernels.NODE]` tables. A dict of sources gives one module for each key; these three are then dicts by
    module name too.
    """
    require_tvm()
    from regression.toolchains.builtin.codegen import emit, integer, targets
    from regression.toolchains.builtin.exporter import sources

    if isinstance(source, Mapping):
        modules = source
        given = [dict(each or {}) for each in (shapes, params, kernels)]
        if unknown := sorted({key for table in given for key in table} - modules.keys()):
            raise SettingsError(
                f"{unknown[0]!r} is no module. Give shapes, params and kernels by module name."
            )
    else:
        modules, given = {name: source}, [{name: each or {}} for each in (shapes, params, kernels)]
    style = style or ("operator" if all(map(sources.is_tir, modules.values())) else "full-model")
    options = emit.ArchiveOptions(style, executor, interface, targets.text(target), version)
    plans = []
    for key, each in modules.items():
        fixed, bound, tables = (by_module.get(key, {}) for by_module in given)
        if not isinstance(each, Model):
            plans.append(sources.plan(key, each, style, fixed, bound, _user_code(tables)))
        elif fixed or bound or tables or style == "operator":
            raise SettingsError(
                "A Model is a full model, and takes its shapes and kernels from regression.load."
            )
        else:
            plans += integer.plans(each.graph, key, each.kernels)
    emit.write_archive(plans, Path(path), options)
    return Path(path)


def _user_code(tables: Mapping[str, Any]) -> dict[str, Any]:
    def texts(paths: Any) -> Any:
        return list(map(str, paths)) if isinstance(paths, Sequence) and not isinstance(paths, str) else paths

    settings = {}
    for node, table in tables.items():
        if not isinstance(table, Mapping):
            raise SettingsError(f"kernels[{node!r}] must be a dict such as {{'sources': ['kernel.c']}}.")
        if "stages" in table:
            raise SettingsError(f"kernels[{node!r}]: `stages` applies to cases. An export has no stages.")
        settings[node] = {"symbol": node, **{key: texts(value) for key, value in table.items()}}
    return load_kernels(settings, lambda text: files.resolve(text, Path.cwd()))
