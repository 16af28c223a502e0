"""From a case's settings to the image for one board."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import glob
from pathlib import Path
from typing import Any, NamedTuple

from regression.core import cache
from regression.core.errors import SettingsError
from regression.model import Model
from regression.targets import cpus
from regression.targets.boards import agent
from regression.targets.boards.image import Image
from regression.toolchains.command import building
from regression.toolchains.firmware.settings import RuntimeTarget
from regression.toolchains.steps import jobs, text
from regression.toolchains.steps.building import run_step
from regression.toolchains.steps.folders import Folders
from regression.toolchains.steps.settings import BuildStep

_CODE = (".c", ".cc", ".cp", ".cpp", ".cxx", ".c++", ".s", ".sx", ".o", ".obj", ".a")
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".inc")


class Firmware(NamedTuple):
    """`model` is the file that the runtime is given."""

    image: Image
    model: Path | None


def firmware(target: RuntimeTarget, model: Model) -> Firmware:
    """Built once for all runs of a case."""
    image, given = model.workspace.once(
        f"firmware for {target.chip.device.url}", lambda: _build(target, model)
    )
    memory = target.chip.porting_layer().memory  # All of RAM is open to a runtime, as on a chip.
    return Firmware(dataclasses.replace(image, ram_end=memory.ram_origin + memory.ram_size), given)


def _build(target: RuntimeTarget, model: Model) -> Firmware:
    device, settings, port = target.chip.device, target.settings, target.chip.porting_layer()
    variables = _variables(target, model)
    given = _given_file(settings.model, model, variables)
    if settings.elf is not None:
        return Firmware(agent.adopt(_existing("elf", settings.elf, variables, model), device, port), given)

    def found(key: str, patterns: list[str]) -> tuple[Path, ...]:
        paths = (path for each in patterns for path in _matching(key, each, variables, model))
        return tuple(dict.fromkeys(paths))

    names = [each for each in settings.libraries if not any(mark in each for mark in "./\\{")]
    libraries = found("libraries", [each for each in settings.libraries if each not in names])
    runtime = agent.RuntimeCode(
        _all_sources(settings.sources, variables, model),
        found("includes", settings.includes),
        (*libraries, *(each.removeprefix("-l") for each in names)),
    )
    flags = [flag for each in target.chip.settings.flags if (flag := text.render(each, variables))]
    compiler = text.render(target.chip.settings.compiler, variables)
    compiling = target.chip.settings.model_copy(update={"flags": flags, "compiler": compiler})
    return Firmware(agent.build(runtime, given, port, compiling, model.templates, model.base), given)


def _given_file(stated: str | None, model: Model, variables: text.Variables) -> Path | None:
    if stated is None:
        return model.build.artifacts.get("compiled", model.path)
    return _existing("model", stated, variables, model) if stated else None


def _existing(key: str, source: str, variables: text.Variables, model: Model) -> Path:
    path = text.render_path(source, variables, model.base)
    if not path.is_file():
        raise _absent(key, path)
    return path


def _matching(key: str, source: str, variables: text.Variables, model: Model) -> list[Path]:
    """Wildcards count only in the user's own text, since a folder's name may hold brackets."""
    if (path := text.render_path(source, variables, model.base)).exists():
        return [path]
    escaped = {
        name: glob.escape(str(each)) if isinstance(each, Path) else each for name, each in variables.items()
    }
    pattern = text.render_path(source, escaped, Path(glob.escape(str(model.base.absolute()))))
    if not (matches := sorted(glob.glob(str(pattern), recursive=True))):  # noqa: PTH207 (it is absolute)
        raise _absent(key, path)
    return [Path(each) for each in matches]


def _all_sources(entries: list[str], variables: text.Variables, model: Model) -> tuple[Path, ...]:
    chosen: list[Path] = []
    for entry in entries:
        if entry.startswith("!"):
            chosen = _without(entry[1:], chosen, variables, model)
        else:
            chosen += (path.parent.resolve() / path.name for path in _sources(entry, variables, model))
    return tuple(dict.fromkeys(chosen))


def _without(pattern: str, paths: list[Path], variables: text.Variables, model: Model) -> list[Path]:
    """A bare name is matched in every folder. A folder stands for all that is in it."""
    if "/" in pattern or "{" in pattern:
        named = {path.resolve() for path in _matching("sources", pattern, variables, model)}
        kept = [path for path in paths if named.isdisjoint([path.resolve(), *path.parents])]
    else:
        kept = [path for path in paths if not fnmatch.fnmatchcase(path.name, pattern)]
    if len(kept) == len(paths):
        raise SettingsError(
            f"[backends.hardware]: `sources` has {'!' + pattern!r}, which matches none of the files "
            "before it. Put it after them, and end a folder's name with a slash."
        )
    return kept


def _sources(source: str, variables: text.Variables, model: Model) -> list[Path]:
    """Wildcards and lists from other build systems also bring headers and notes, which are not compiled."""
    paths = _matching("sources", source, variables, model)
    code = [path for path in paths if path.suffix.lower() in _CODE and path.is_file()]
    if not code and not all(path.suffix in _HEADERS for path in paths):
        kind = "the folder " if paths[0].is_dir() else ""
        raise SettingsError(
            f"`sources` names {kind}{paths[0]}. Name C, C++, assembly or object files, as in src/*.c."
        )
    return code


def _absent(key: str, path: Path) -> SettingsError:
    return SettingsError(
        f"[backends.hardware]: `{key}` names {path}, which cannot be found. It is relative to the case; "
        "write {{ build }}/NAME for a file that the build step makes."
    )


def _variables(target: RuntimeTarget, model: Model) -> dict[str, Any]:
    """What the settings can use. The build step runs now."""
    device, settings, port = target.chip.device, target.settings, target.chip.porting_layer()
    shared = text.model_variables(model) if settings.build else building.variables(model)
    shared["model"] = model.path.absolute()

    @functools.cache
    def exported() -> Path:
        # A file that the build step makes is not there yet, and is sent to the board instead.
        later = settings.model and "{{" in settings.model
        return agent.exported(
            device, port, None if later else _given_file(settings.model, model, shared), model.templates
        )

    variables = shared | {
        "device": device.url,
        "cpu": port.core,
        "cpu_flags": list(cpus.CORES[port.core].gcc),
        "agent": text.Lazy(exported),
        "compiled": text.Lazy(lambda: _given_file(None, model, shared) or model.path),
    }
    if settings.build:
        if any("agent_sources" in word for word in settings.build.command):
            variables["agent_sources"] = sorted(exported().glob("*.c"))
        variables["build"] = _built(settings.build, variables, model)
    return variables


def _built(step: BuildStep, variables: dict[str, Any], model: Model) -> Path:
    """What the step made, at a path that stays the same between runs, so that it is compiled once."""
    folder = run_step(model, step, variables, Folders())
    if step.depends is not None:
        return folder
    (folder / jobs.LOG).unlink(missing_ok=True)
    return model.workspace.once(f"copy of {folder}", lambda: cache.kept("generated", folder))
