"""A folder that fails as the stage did, with nothing but this package installed."""

from __future__ import annotations

import glob
import re
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from regression import frontends
from regression.core import templating
from regression.core.feeding import to_real
from regression.core.masking import masked
from regression.core.result import Result, Tensors
from regression.core.trace import Trace
from regression.diagnose import spans
from regression.diagnose.divergence import Divergence
from regression.diagnose.evidence import Rerun
from regression.diagnose.location import Inquiry
from regression.formats import dumps
from regression.graph import Graph, store
from regression.model import Model, contract, cutting
from regression.model.checking import without_unread
from regression.model.kernels import SOURCE_SUFFIXES, by_node
from regression.samples import SampleSet


def write(
    folder: Path,
    inquiry: Inquiry,
    divergence: Divergence,
    case: Mapping[str, Any],
    summary: str,
    *,
    is_cut: bool,
) -> list[str]:
    """Returns the words of the command that fails, with `folder` in it.

    With `is_cut`, the model is one node's own file, which goes into the folder too.
    """
    model, stage, trace = inquiry.model, inquiry.evidence.stage, inquiry.trace
    partner = divergence.explanation.partner
    divergences = [divergence, partner] if partner else [divergence]
    parts = [each.span for each in divergences if each.span and each.span.inputs]
    graph = spans.subgraph(model.graph, parts) if len(parts) == len(divergences) else None
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    operands = {name: values for each in divergences for name, values in each.operands.items()}
    inputs = {name: operands[name] for name in graph.inputs} if graph else trace.inputs
    dumps.save(Result(fixed=inputs), folder / "inputs.npz")
    for side in ("expected", "actual"):
        values = {each.tensor.name: each.tensor.as_values(getattr(each.tensor, side)) for each in divergences}
        result = Result(
            fixed={name: each.codes for name, each in values.items() if each.codes is not None},
            floats={name: each.floats for name, each in values.items() if each.floats is not None},
            quantization={name: each.quantization for name, each in values.items() if each.quantization},
        )
        dumps.save(result, folder / f"{side}.npz")

    def command(base: Path) -> list[str]:
        files = [base] if graph else [base / "expected.npz", base / "actual.npz"]
        return ["regression", "check" if graph else "diff", *map(str, files)]

    if is_cut:
        live = _write_model(folder, stage, trace, case)
    else:
        live = graph is not None and _write_live(folder, model, stage.name, graph, case)
    if graph:
        store.save(graph, folder / "node.npz")
        slot = "csim" if stage.name == "fixed" else stage.name
        recorded = {"backends": {slot: {"use": "dump", "path": "actual.npz"}}}
        _write_case(folder / "case.toml", ["fixed", slot], recorded)
    is_ours = live and stage.backend is not None
    if graph and not (is_cut or is_ours) and model.description.quantized and cutting.can_cut(model):
        _write_part(folder, model, graph, operands)
    context = {
        "case": model.name,
        "stage": stage.name,
        "summary": summary,
        "runnable": graph is not None,
        "live": live,
        "is_cut": is_cut,
        "model_file": file_name(model) if (folder / file_name(model)).exists() else None,
        "calibrated": (folder / "calibration.npz").exists(),
    }
    readme = templating.render(
        "reproducer/README.md.j2", model.templates, command=" ".join(command(Path())), **context
    )
    (folder / "README.md").write_text(masked(readme), encoding="utf-8")
    return command(folder)


def _write_case(path: Path, stages: list[str], keys: Mapping[str, Any]) -> None:
    # The nearest pyproject.toml gives a case its defaults, and the project's would not fit one node.
    (path.parent / "pyproject.toml").write_text("[tool.regression]\n", encoding="utf-8")
    case = {"model": "node.npz", "inputs": "inputs.npz", "stages": stages, "golden": False}
    case["samples"] = {stages[-1]: "all"}
    case |= {key: value for key, value in keys.items() if value not in ([], {})}
    path.write_text(tomlkit.dumps(masked(case)), encoding="utf-8")


def _write_live(folder: Path, model: Model, stage: str, graph: Graph, case: Mapping[str, Any]) -> bool:
    """`live.toml` runs the integer node again, where the backend can."""
    backend = contract.backend(model.backend(stage))
    if not (backend and backend.portable and model.build.archive_follows_graph):
        return False
    keys = {
        "devices": [model.device] if backend.on_boards else [],
        "backends": {name: table for name, table in case.get("backends", {}).items() if name == stage},
        "kernels": _copy_kernels(folder, model, graph),
    }
    _write_case(folder / "live.toml", ["fixed", stage], keys)
    return True


def file_name(model: Model) -> str:
    return f"node.{model.description.format}"


def _write_model(folder: Path, stage: Rerun, trace: Trace, case: Mapping[str, Any]) -> bool:
    """The file for a vendor, and `live.toml`, which builds it as the case does unless a hook answers."""
    model = stage.model
    shutil.copyfile(model.path, folder / file_name(model))
    samples = dict(trace.inputs)
    for name, parameters in model.file_quantization.items():
        if name in samples and samples[name].dtype.kind == "f":
            samples[name] = parameters.quantize(samples[name])
    dumps.save(Result(fixed=samples), folder / "samples.npz")
    keys: dict[str, Any] = {"model": file_name(model), "inputs": "samples.npz", "platforms": [model.platform]}
    if not model.description.quantized and model.calibration:
        _save_in_batches(SampleSet.of(model.calibration), folder / "calibration.npz")
        keys |= {"calibration": "calibration.npz", "calibration_method": model.calibration_method}
    if not (backend := stage.backend):
        return False
    keys |= {
        key: _anchored(case[key], model.base) for key in ("chips", "backends", "templates") if key in case
    }
    keys["devices"] = [model.device] if backend.on_boards else []
    if model.streaming:
        keys["state"] = {}
    _write_case(folder / "live.toml", [stage.name], without_unread(keys, model.chip, [stage.name]))
    return True


def _save_in_batches(samples: SampleSet, path: Path) -> None:
    """As `numpy.savez` would, if they fitted in memory."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, column in samples.columns.items():
            shape = (len(column), *column.first.shape[1:])
            header = {"descr": column.first.dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, header)
                for batch in SampleSet({name: column}).batches():
                    file.write(batch[name].tobytes())


def _write_part(folder: Path, model: Model, graph: Graph, operands: Tensors) -> None:
    """A quantised file needs no calibration, so its nodes can be handed to a vendor without a trial build."""
    ends = (*graph.inputs, *graph.outputs)
    if len(graph.outputs) > 1 or any(graph.tensors[name].internal for name in ends):
        return
    path = folder / file_name(model)
    fed = cutting.cutter(model).write(path, graph.outputs[0], graph.inputs)
    if not set(fed.values()) <= operands.keys():  # A computed shape has led past the node's own inputs.
        path.unlink()
        return
    samples = {}
    for port in frontends.describe(path).inputs:
        codes, tensor = operands[fed[port.name]], graph.tensors[fed[port.name]]
        samples[port.name] = to_real(codes, tensor) if port.dtype.kind == "f" else codes
    dumps.save(Result(fixed=samples), folder / "samples.npz")


def _anchored(setting: Any, base: Path) -> Any:
    """With the case's folder spelt out wherever a text counts from it."""
    if isinstance(setting, Mapping):
        return {key: each if key == "use" else _anchored(each, base) for key, each in setting.items()}
    if isinstance(setting, list):
        return [_anchored(each, base) for each in setting]
    if not isinstance(setting, str):
        return setting
    home = base.absolute()
    if setting and glob.glob(setting, root_dir=home):  # noqa: PTH207 (Path.glob refuses absolute patterns)
        return str(home / setting)
    return re.sub(r"\{\{\s*case\s*\}\}", lambda _: str(home), setting)


def _copy_kernels(folder: Path, model: Model, graph: Graph) -> dict[str, Any]:
    tables, kernels = {}, by_node(model.kernels, model.graph)
    for number, node in enumerate(node for node in graph.nodes if node.name in kernels):
        code, home = kernels[node.name], f"kernel_{number}"
        for name, content in code.files.items():
            (folder / home / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / home / name).write_bytes(content)
        includes = [f"{home}/{each}" for each in code.includes if (folder / home / each).is_dir()]
        sources = [f"{home}/{name}" for name in code.files if name.endswith(SOURCE_SUFFIXES)]
        table: dict[str, Any] = {
            "symbol": code.symbol,
            "sources": sources,
            "includes": includes,
            "flags": code.flags,
        }
        table |= {"scratch_bytes": code.scratch_bytes} | ({"stages": code.stages} if code.stages else {})
        tables[node.name] = table
    return tables
