"""From a case's settings to the image for one board."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import glob
from pathlib import Path
from typing import Any, NamedTuple

from regression.core import cache, text
from regression.core.errors import SettingsError
from regression.model import Model
from regression.targets import cpus
from regression.targets.boards import agent
from regression.targets.boards.image import Image
from regression.toolchains.command import building
from regression.toolchains.firmware.settings import RuntimeTarget
from regression.toolchains.steps import jobs
from regression.toolchains.steps.building import located, model_variables, run_step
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
    return model.workspace.once(f"firmware for {target.chip.device.url}", lambda: _build(target, model))


def _build(target: RuntimeTarget, model: Model) -> Firmware:
    chip, settings, port = target.chip, target.settings, target.chip.porting_layer()
    variables = _variables(target, model)
    paths, given = _Paths(variables, model.base), _given_file(settings.model, model, variables)
    if settings.elf is not None:
        image = agent.adopt(located("elf", settings.elf, variables, model.base, folder=False), chip)
    else:
        names = [each for each in settings.libraries if not any(mark in each for mark in "./\\{")]
        libraries = paths.every("libraries", [each for each in settings.libraries if each not in names])
        runtime = agent.RuntimeCode(
            paths.sources(settings.sources),
            paths.every("includes", settings.includes),
            (*libraries, *(each.removeprefix("-l") for each in names)),
            text.render(chip.settings.compiler, variables),
            tuple(flag for each in chip.settings.flags if (flag := text.render(each, variables))),
        )
        image = agent.build(runtime, given, chip)
    # All of RAM is open to a runtime, as on a chip.
    return Firmware(dataclasses.replace(image, ram_end=port.memory.ram_origin + port.memory.ram_size), given)


def _given_file(stated: str | None, model: Model, variables: text.Variables) -> Path | None:
    if stated is None:
        return model.build.artifacts.get("compiled", model.path)
    return located("model", stated, variables, model.base, folder=False) if stated else None


class _Paths(NamedTuple):
    """Finds the files that the table's keys name, as templates with wildcards."""

    variables: text.Variables
    base: Path

    def every(self, key: str, patterns: list[str]) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(path for each in patterns for path in self._matching(key, each)))

    def sources(self, entries: list[str]) -> tuple[Path, ...]:
        chosen: list[Path] = []
        for entry in entries:
            if entry.startswith("!"):
                chosen = self._without(entry[1:], chosen)
            else:
                chosen += (path.parent.resolve() / path.name for path in self._code(entry))
        return tuple(dict.fromkeys(chosen))

    def _matching(self, key: str, source: str) -> list[Path]:
        """Wildcards count only in the user's own text, since a folder's name may hold brackets."""
        if (path := text.render_path(source, self.variables, self.base)).exists():
            return [path]
        escaped = {
            name: glob.escape(str(each)) for name, each in self.variables.items() if isinstance(each, Path)
        }
        base = Path(glob.escape(str(self.base.absolute())))
        pattern = text.render_path(source, {**self.variables, **escaped}, base)
        matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207 (it is absolute)
        return [Path(each) for each in matches] or [located(key, source, self.variables, self.base)]

    def _without(self, pattern: str, paths: list[Path]) -> list[Path]:
        """A bare name is matched in every folder. A folder stands for all that is in it."""
        if "/" in pattern or "{" in pattern:
            named = {path.resolve() for path in self._matching("sources", pattern)}
            kept = [path for path in paths if named.isdisjoint([path.resolve(), *path.parents])]
        else:
            kept = [path for path in paths if not fnmatch.fnmatchcase(path.name, pattern)]
        if len(kept) == len(paths):
            raise SettingsError(
                f"[backends.hardware]: `sources` has {'!' + pattern!r}, which matches none of the files "
                "before it. Put it after them, and end a folder's name with a slash."
            )
        return kept

    def _code(self, source: str) -> list[Path]:
        """Wildcards and other build systems' lists also bring headers and notes, which are not compiled."""
        paths = self._matching("sources", source)
        code = [path for path in paths if path.suffix.lower() in _CODE and path.is_file()]
        if not code and not all(path.suffix in _HEADERS for path in paths):
            kind = "the folder " if paths[0].is_dir() else ""
            raise SettingsError(
                f"`sources` names {kind}{paths[0]}. Name C, C++, assembly or object files, as in src/*.c."
            )
        return code


def _variables(target: RuntimeTarget, model: Model) -> dict[str, Any]:
    """What the settings can use. The build step runs now."""
    device, settings, port = target.chip.device, target.settings, target.chip.porting_layer()
    shared = model_variables(model) if settings.build else building.variables(model)
    shared["model"] = model.path.absolute()

    @functools.cache
    def exported() -> Path:
        # A file that the build step makes is not there yet, and is sent to the board instead.
        later = settings.model and "{{" in settings.model
        return agent.exported(target.chip, None if later else _given_file(settings.model, model, shared))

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
