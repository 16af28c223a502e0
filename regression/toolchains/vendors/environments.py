"""Each vendor's pinned environment: where it is, whether it is whole, and making it.

An environment holds its own path, so it cannot be built aside and renamed. It is built in place, and counts
as installed only once its stamp is written, which is the last step.
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from regression.core import files, process
from regression.core.environment import Installation, toolchains_root
from regression.core.errors import SettingsError
from regression.toolchains.vendors.package import VendorPackage

_CLAIM = ".regression-toolchain"


def folder(vendor: VendorPackage) -> Path:
    return vendor.installation.folder


def python(vendor: VendorPackage) -> Path:
    return vendor.installation.python


def variables(vendor: VendorPackage) -> dict[str, str | None]:
    dotnet = folder(vendor) / "conda" / "lib" / "dotnet"
    return dict.fromkeys(Installation.SHUT_OUT) | ({"DOTNET_ROOT": str(dotnet)} if dotnet.is_dir() else {})


def other_releases(vendor: VendorPackage) -> list[VendorPackage]:
    """Those that are installed beside the pinned one."""
    names = sorted(path.name for path in toolchains_root().glob(f"{vendor.name}-*"))
    releases = [replace(vendor, release=name.removeprefix(f"{vendor.name}-")) for name in names]
    return [release for release in releases if is_installed(release)]


def _recipe(vendor: VendorPackage) -> str:
    return "\n".join([str(folder(vendor).resolve()), *vendor.conda, *sorted(vendor.requirements), ""])


def is_installed(vendor: VendorPackage) -> bool:
    try:
        return vendor.installation.stamp.read_text("utf-8") == _recipe(vendor) and python(vendor).exists()
    except OSError:
        return False


def installed_version(vendor: VendorPackage) -> str | None:
    return vendor.version if is_installed(vendor) else None


def install(vendor: VendorPackage, say: Callable[[str], object]) -> bool:
    """Whether there was anything to do."""
    from filelock import FileLock

    if is_installed(vendor):
        return False
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SettingsError(
            f"{vendor.name} is pinned for Linux on x86-64. Here, install it yourself and name its "
            "interpreter as `python` in a [chips] table."
        )
    place = folder(vendor)
    toolchains_root().mkdir(parents=True, exist_ok=True)
    with FileLock(toolchains_root() / f".{vendor.name}.lock"):
        if is_installed(vendor):
            return False
        if place.exists() and any(place.iterdir()) and not (place / _CLAIM).exists():
            raise SettingsError(
                f"{place} holds files that this command did not make. Move them, or set "
                "REGRESSION_TOOLCHAINS to another folder."
            )
        found = _find_python(vendor)
        conda = [*([] if found else [f"python={vendor.pythons[0]}"]), *_lacking(vendor)]
        manager = _conda_manager(vendor, conda) if conda else None
        _remove(vendor)
        try:
            place.mkdir(exist_ok=True)
            (place / _CLAIM).touch()
            if manager:
                say(f"Getting {' and '.join(conda)} from conda-forge")
                options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
                _run(vendor, manager, "create", *options, "--prefix", place / "conda", *conda)
            say(f"Installing {len(vendor.requirements)} packages")
            base = found or place / "conda/bin/python"
            _run(vendor, *_uv("venv"), "--quiet", "--python", base, place / "venv")
            (place / "pins.txt").write_text("\n".join(vendor.requirements), "utf-8")
            pip: list[str | Path] = [*_uv("pip", "install"), "--python", python(vendor), *_pips_find_links()]
            _run(vendor, *pip, "--no-deps", "--requirement", "pins.txt")
            if vendor.resolved:
                _run(vendor, *pip, "--constraint", "pins.txt", *vendor.resolved)
            _set_aside_system_libraries(place)
            files.write_atomically(vendor.installation.stamp, _recipe(vendor).encode())
        except BaseException:
            _remove(vendor)
            raise
    return True


def _remove(vendor: VendorPackage) -> None:
    """The stamp goes first and the claim last, so that a removal which is cut short is finished next time."""
    vendor.installation.stamp.unlink(missing_ok=True)
    for part in ("venv", "conda", "."):
        shutil.rmtree(folder(vendor) / part, ignore_errors=True)


def _uv(*words: str) -> list[str]:
    from uv import find_uv_bin

    return [find_uv_bin(), *words, "--no-python-downloads"]


def _pips_find_links() -> list[str]:
    """Where the user has told pip to look for wheels. uv reads only its own settings, which come first."""
    if "UV_FIND_LINKS" in os.environ:
        return []
    configured = process.run([sys.executable, "-m", "pip", "config", "get", "global.find-links"])
    places = os.environ.get("PIP_FIND_LINKS", configured.log if configured.ok else "").split()
    urls = [place for place in places if "://" in place]
    folders = [Path(place).absolute() for place in places if Path(place).exists()]
    return [f"--find-links={place}" for place in (*urls, *folders)]


def _find_python(vendor: VendorPackage) -> str | None:
    if "{}.{}".format(*sys.version_info) in vendor.pythons:
        return sys.executable
    for wanted in vendor.pythons:
        found = process.run([*_uv("python", "find"), "--system", "--no-project", wanted])
        if found.ok:
            return found.log.splitlines()[-1]  # Warnings come before it.
    return None


def _lacking(vendor: VendorPackage) -> list[str]:
    """.NET is the only such package so far, and one that is already here will do."""
    runtimes = Path(os.environ.get("DOTNET_ROOT") or os.devnull) / "shared" / "Microsoft.NETCore.App"
    return [] if any(runtimes.glob("7.*")) else list(vendor.conda)


def _conda_manager(vendor: VendorPackage, packages: list[str]) -> str:
    if found := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        return found
    python = f"Python {vendor.pythons[0]} and put it on PATH"
    by_hand = [
        python if each.startswith("python") else "the .NET 7 runtime and set DOTNET_ROOT" for each in packages
    ]
    raise SettingsError(
        f"{vendor.name} needs {' and '.join(packages)}. Put micromamba, mamba or conda on PATH to have it "
        f"fetched from conda-forge, or install {', and '.join(by_hand)}. Then run `{vendor.install_command}` "
        "again."
    )


def _run(vendor: VendorPackage, *command: str | Path) -> None:
    """The tools show their own progress and errors."""
    with process.started(command, stdin=subprocess.DEVNULL, cwd=folder(vendor)) as child:
        status = child.wait()
    if status:
        raise SettingsError(
            f"{vendor.name} was not installed: `{process.show(command)}` exited with status {status}. "
            f"Mend what it printed above, and run `{vendor.install_command}` again."
        )


def _set_aside_system_libraries(place: Path) -> None:
    """TPU-MLIR bundles parts of Ubuntu 22.04's C library, which crash under any other dynamic loader."""
    for name in ("libc.so.6", "libm.so.6", "libpthread.so.0"):
        for path in place.glob(f"venv/lib/*/site-packages/tpu_mlir/lib/third_party/{name}"):
            path.unlink()
