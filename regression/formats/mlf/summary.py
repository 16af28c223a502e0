"""An archive, or the change between two, as JSON values and as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from regression.formats.mlf import signature
from regression.formats.mlf.view import Contents, Module

_SIZES = ("workspace_bytes", "constants_bytes", "io_bytes")
_IDENTITY = ("style", "executors", "targets", "tvm_version")


def describe(archive: Contents) -> dict[str, Any]:
    return {
        "version": archive.version,
        **{key: getattr(archive, key) for key in _SIZES},
        "modules": {name: _module(module) for name, module in archive.modules.items()},
        "files": {name: len(content) for name, content in archive.files.items()},
    }


def _module(module: Module) -> dict[str, Any]:
    described = {key: getattr(module, key) for key in (*_IDENTITY, *_SIZES, "functions")}
    described["exported"] = module.exported.isoformat()
    for side in ("inputs", "outputs"):
        ports = signature.ports(module, side)
        described[side] = {name: port._asdict() for name, port in ports.items()}
    described["arguments"] = {name: [a._asdict() for a in e] for name, e in module.arguments.items()}
    described["parameters"] = {
        name: {"dtype": data.dtype.name, "shape": data.shape, "size_bytes": data.nbytes}
        for name, data in module.parameters.items()
    }
    described["sids"] = [each.to_dict() for each in module.sids]
    return described


def lines(described: Mapping[str, Any]) -> Iterator[str]:
    yield f"Model Library Format version {described['version']}, {len(described['files'])} files"
    for name, module in described["modules"].items():
        yield f"\nmodule {name}"
        for key in (*_IDENTITY, "exported", *_SIZES):
            if (text := _text(module[key])) != "":
                yield f"  {key:<16} {text}"
        for side in ("inputs", "outputs", "parameters"):
            for tensor, port in module[side].items():
                yield f"  {side[:-1]:<16} {tensor!r}: {_tensor(port)}"
        for function, workspace in module["functions"].items():
            arguments = "; ".join(f"{a['name']}: {_tensor(a)}" for a in module["arguments"].get(function, ()))
            yield f"  {'function':<16} {function} ({arguments or f'workspace {workspace}'})"


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(value)
    return "" if value is None else str(value)


def _tensor(port: Mapping[str, Any]) -> str:
    shape = "" if port["shape"] is None else f" {list(port['shape'])}"
    size = "size not recorded" if port["size_bytes"] is None else f"{port['size_bytes']} bytes"
    return f"{port['dtype'] or 'type not recorded'}{shape}, {size}"


def changes(old: Contents, new: Contents) -> list[dict[str, Any]]:
    """Each fact that differs, dates aside, with its `old` and `new` value. The largest growth is first."""
    # Lone modules are compared with each other whatever their names.
    label_modules = len(old.modules) > 1 or len(new.modules) > 1
    before, after = (dict(_facts(archive, label_modules=label_modules)) for archive in (old, new))
    found: list[dict[str, Any]] = [
        {"what": what, "old": before.get(what), "new": after.get(what)}
        for what in before | after
        if before.get(what) != after.get(what)
    ]
    for each in found:
        sizes = [each[key] or 0 for key in ("old", "new")]
        each["growth"] = sizes[1] - sizes[0] if all(isinstance(size, int) for size in sizes) else None
    return sorted(found, key=lambda each: (each["what"] not in _SIZES, -(each["growth"] or 0)))


def _facts(archive: Contents, *, label_modules: bool) -> Iterator[tuple[str, int | str]]:
    described = describe(archive)
    yield "version", str(archive.version)
    yield "modules", ", ".join(archive.modules)
    yield from ((key, described[key]) for key in _SIZES)
    for name, module in described["modules"].items():
        label = f"{name}: " if label_modules else ""
        yield from ((label + key, _text(module[key])) for key in _IDENTITY)
        yield from ((label + key, module[key]) for key in _SIZES)
        for side in ("inputs", "outputs"):
            yield from ((f"{label}{side[:-1]} {key!r}", _tensor(port)) for key, port in module[side].items())
        for key, port in module["parameters"].items():
            yield f"{label}parameter {key!r}", port["size_bytes"]
        for function, size in module["functions"].items():
            yield f"{label}workspace of {function.removeprefix(f'tvmgen_{name.lower()}_')}", size
    yield from (
        (f"file {name}", size) for name, size in described["files"].items() if name != "metadata.json"
    )


def change_line(change: Mapping[str, Any]) -> str:
    old, new = ("absent" if change[key] is None else change[key] for key in ("old", "new"))
    growth = f" ({change['growth']:+} bytes)" if change["growth"] else ""
    return f"{change['what']}: {old} -> {new}{growth}"
