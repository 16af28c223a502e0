"""Kneron's toolchain, as an adapter whose scales come from the compiler's `ioinfo.json`."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from regression.core.build import Build
from regression.core.errors import SettingsError
from regression.core.result import Quantization, Result, Tensors
from regression.model import Model
from regression.model.contract import Backend, Toolchain
from regression.toolchains.adapter import building, running
from regression.toolchains.adapter.sdk import Sdk, in_cache
from regression.toolchains.command import scales
from regression.toolchains.kneron.settings import NAME, KneronOptions, KneronStageSettings, setup
from regression.toolchains.steps.building import declared_files
from regression.toolchains.steps.calibration import require_calibration

_ADAPTER = Path(__file__).with_name("adapters") / "kneron.py"
_CHIPS = ("720", "520", "530", "630", "730")
_MODEL_FILES = {"fixed": "bie", "csim": "nef"}


class _KneronBuild(NamedTuple):
    """`files` were made or given, and `scales` are those of the inputs and outputs."""

    sdk: Sdk
    built: building.Built
    files: dict[str, Path]
    scales: dict[str, Quantization]


def _prebuilt(model: Model, options: KneronOptions) -> dict[str, Path]:
    stated = {"bie": options.bie, "nef": options.nef, "ioinfo": options.ioinfo}
    given = {kind: model.resolve(path).absolute() for kind, path in stated.items() if path}
    if missing := [str(path) for path in given.values() if not path.is_file()]:
        raise SettingsError(f"Kneron's prebuilt {', '.join(missing)} cannot be found.")
    return given


def _sdk(model: Model, *, float_only: bool = False) -> Sdk:
    chip, python, options, limits = setup(model)
    keys = ("model_id", "version", "input_fmt", "optimize", "analysis", "compile", "output_order")
    passed = {key: getattr(options, key) for key in keys}
    if not float_only:
        passed |= {kind: str(path) for kind, path in _prebuilt(model, options).items()}
    passed |= {"float_only": float_only, "jobs": 1 if model.state else options.jobs}
    return Sdk(
        NAME,
        in_cache(_ADAPTER),
        python,
        chip,
        passed,
        {"build": limits},
        depends=None if options.depends is None else declared_files(model, options.depends),
        source=model.float_path,
        calibrates=not float_only,
    )


def _compile(model: Model) -> _KneronBuild:
    chip, _, options, _ = setup(model)
    sdk = _sdk(model)
    if not (options.bie or options.nef):
        require_calibration(model)
    built = building.built(model, sdk)
    files = built.artifacts | _prebuilt(model, options)
    if "ioinfo" not in files or files["ioinfo"].suffix == ".csv":
        return _KneronBuild(sdk, built, files, built.scales)
    stored = scales.read_file(model, files["ioinfo"], chip, options.output_order)
    known = {name: tensor.quantization for name, tensor in stored.items() if tensor.quantization}
    return _KneronBuild(sdk, built, files, known)


def _compiled(model: Model) -> _KneronBuild:
    return model.workspace.once("kneron", lambda: _compile(model))


def build(model: Model) -> Build:
    _, built, files, quantization = _compiled(model)
    return Build(
        quantization=quantization,
        artifacts=files | {"compiled": files["nef"]},
        toolchain=f"Kneron toolchain {built.about.versions.get('ktc', '')}".strip(),
    )


def _build_for_stages(model: Model) -> Build | None:
    """`use = "kneron"` on an integer stage replaces the platform's toolchain."""
    return build(model) if any(model.backend(stage) == NAME for stage in _MODEL_FILES) else None


def infer(stage: str, model: Model, inputs: Tensors, dump_level: int) -> Result:
    if stage == "float":
        sdk = model.workspace.once("kneron float", lambda: _sdk(model, float_only=True))
        return running.run(sdk, building.built(model, sdk), stage, model, inputs, dump_level, {})
    model.build  # noqa: B018 (so that a failure is the build's)
    sdk, built, files, known = _compiled(model)
    if (kind := _MODEL_FILES[stage]) not in files:
        raise SettingsError(f"The {stage} stage runs a .{kind} file. Give `{kind}` beside the prebuilt NEF.")
    # `ktc` takes real values, and quantises them itself.
    real = {
        name: known[name].dequantize(values) if name in known and values.dtype.kind != "f" else values
        for name, values in inputs.items()
    }
    of_outputs = {name: each for name, each in known.items() if name in model.outputs.names}
    result = running.run(sdk, built, stage, model, real, dump_level, of_outputs)
    if stage == "csim":
        result.blame = "Kneron's compiler or simulator"
    return result


TOOLCHAIN = Toolchain(build, _CHIPS, ("onnx",), applies=("options", "python"), stages=("fixed", "csim"))
BACKEND = Backend(
    infer,
    ("float", "fixed", "csim"),
    _build_for_stages,
    settings=KneronStageSettings,
    applies=(),
    replaces_toolchain=lambda stage, table: stage in _MODEL_FILES,
)
