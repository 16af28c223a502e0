"""`regression add`: measure a model, write its case with limits that fit, and record its golden."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regression.cli import flags
from regression.core.entry import FAILING
from regression.core.environment import chosen_device
from regression.core.errors import DataError, RegressionError, SettingsError
from regression.report import terminal
from regression.verdict import cases, driver, goldens, proposal, suite_files
from regression.verdict.cases.reading import project_above
from regression.verdict.options import RunOptions, parse_stages

_GENERIC_NAME = re.compile(r"model([-_.](full|integer|float\d*|fp\d+|u?int\d+|quant(i[sz]ed)?|qdq))*")


class _CaseFailsError(Exception):
    """The model was read, and a check on it failed."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file")
    flags.add_case_keys(parser)
    parser.add_argument("--name", help="the case's folder below cases/ (default: from the model's name)")
    parser.add_argument("--cases", type=Path, metavar="DIR", help="default: the nearest cases/ at or above .")
    parser.add_argument("--stages", metavar="LIST", help="the case's stages, such as float,fixed,csim")
    parser.add_argument(
        "--device",
        action="append",
        metavar="URL",
        help="repeat it for several boards (default: an emulated Cortex-M4)",
    )


def run(arguments: argparse.Namespace) -> int:
    suite = _suite(arguments.cases)
    name = _name(arguments, suite)
    path = suite / name / cases.FILE_NAME
    tables = _tables(arguments, path.parent, suite.parent)
    try:
        with _new_folder(path.parent):
            case = cases.Case.from_tables(name, path, tables, project_above(path.parent))
            limits = proposal.propose(case, _check(case, RunOptions(goldens=False)))
            path.write_text(proposal.as_toml(tables, limits), encoding="utf-8", newline="\n")
            targets = _check(cases.read(path, name), RunOptions(update=True, advise=True))
            for golden_path, golden in filter(None, (target.stages.new_golden for target in targets)):
                goldens.write(golden, golden_path)
    except _CaseFailsError as error:
        print(f"{error}\nThe case was not added.")
        return 1
    entries = [target.entry() for target in targets]
    print(*terminal.table(entries), "", f"Wrote {_shown(path)}:", "", path.read_text("utf-8"), sep="\n")
    print(*_warnings(tables), f"Next: {shlex.join(['pytest', _shown(path.parent)])}", sep="\n")
    return 0


def _suite(given: Path | None) -> Path:
    here = Path.cwd()
    for folder in [given] if given else [parent / "cases" for parent in (here, *here.parents)]:
        if any(suite_files.describe(path).runs_cases for path in folder.glob("*.py")):
            return folder.resolve()
    raise SettingsError(f"There is no suite in {given or 'cases/'}. Run `regression init` first.")


def _names_for(model: Path) -> Iterator[str]:
    """Ever longer ones. A name such as `model_int8` says nothing without its folder's."""
    words, folders = [model.stem], [each.name for each in model.parents if each.name]
    if _GENERIC_NAME.fullmatch(model.stem) and folders:
        words = [folders.pop(0), re.sub(r"^model[-_.]?", "", model.stem)]
    yield "_".join(filter(None, words))
    for folder in folders:
        words.insert(0, folder.lstrip("."))
        yield "_".join(filter(None, words))


def _holds_another(folder: Path, model: Path) -> bool:
    with contextlib.suppress(RegressionError):
        case = cases.read(folder)
        return (
            not isinstance(case.settings.model, str) or case.resolve(case.settings.model).resolve() != model
        )
    return False


def _has_twin(model: Path) -> bool:
    """Whether the same name is there in another format, so that only the suffix tells the two apart."""
    return all(model.with_suffix(suffix).exists() for suffix in (".onnx", ".tflite"))


def _default_name(given: Path, suite: Path) -> str:
    """The first that no other model has. A model that is a case already gets that case's name."""
    model = given.resolve()
    names = list(_names_for(model))
    names.insert(1 if _has_twin(given) else len(names), f"{names[0]}_{given.suffix[1:]}")
    return next((name for name in names if not _holds_another(suite / name, model)), names[0])


def _name(arguments: argparse.Namespace, suite: Path) -> str:
    name = str(arguments.name or _default_name(Path(arguments.model), suite)).replace("\\", "/")
    if any(not part or part.startswith(".") or ":" in part for part in name.split("/")):
        raise SettingsError(f"{name!r} cannot name a case. Give --name a folder such as kws or audio/kws.")
    return name


def _tables(arguments: argparse.Namespace, folder: Path, project: Path) -> dict[str, Any]:
    def placed(text: str) -> Path:
        # The file itself may be a link, into a data store say; only its folder is followed.
        path = Path(text).absolute().parent.resolve() / Path(text).name
        return Path(os.path.relpath(path, folder.resolve())) if path.is_relative_to(project) else path

    tables = {"model": flags.literal(placed(arguments.model)), **flags.keys(arguments, placed)}
    if arguments.stages:
        tables["stages"] = list(parse_stages(arguments.stages))
    if arguments.device is not None:
        tables["devices"] = [chosen_device(url) for url in arguments.device]
    return tables


@contextlib.contextmanager
def _new_folder(folder: Path) -> Iterator[None]:
    """Afterwards there is a whole case, or nothing that was not there before."""
    if any((folder / name).exists() for name in (cases.FILE_NAME, "golden")):
        raise SettingsError(
            f"{_shown(folder)} is a case already. Choose another --name. To change it and keep its history, "
            "edit its case.toml and run pytest with --regression-update."
        )
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        (folder / cases.FILE_NAME).unlink(missing_ok=True)
        shutil.rmtree(folder / "golden", ignore_errors=True)
        with contextlib.suppress(OSError):
            for each in missing:
                each.rmdir()
        raise


def _check(case: cases.Case, options: RunOptions) -> list[driver.CheckedTarget]:
    targets = []
    for target in driver.check_case(case, options):
        _require_passed(target)
        targets.append(target)
    return targets


def _require_passed(target: driver.CheckedTarget) -> None:
    checked = target.stages
    if checked.verdict.outcome != "skipped" and not any(one.outcome in FAILING for one in target.verdicts):
        return
    lines = list(target.entry().get("failures", [checked.verdict.reason or ""]))
    if target.had_bad_input:
        raise DataError("\n".join(lines))
    if [stage for stage, stop in checked.ran.stops.items() if stop.status == "error"] == ["hardware"]:
        lines.append("To use another board give --device, and for none, --stages float,fixed,csim.")
    if any("platform_toml" in each for each in target.entry().get("divergences", [])):
        lines.append("Give each such key to `add` as --set 'chips.NAME.KEY=VALUE'.")
    comparisons = checked.verdict.findings.comparisons
    inexact = any(one.reference == "float" and not one.found.passed for one in comparisons)
    if inexact and not checked.case.limits.stays_float:
        lines.append("Try real samples. `regression check` says why it loses so much, and what to change.")
        lines.append("If the model does its job, give its --task, or --set tolerance.fixed.min_snr_db=N.")
    raise _CaseFailsError("\n".join(lines))


def _warnings(tables: dict[str, Any]) -> Iterator[str]:
    if "inputs" not in tables:
        yield "The samples are random, so the SNR says little about real use. Give the case `inputs`."
    paths = (tables.get(key) for key in ("model", "float_model", "inputs", "calibration", "labels"))
    if any(isinstance(each, str) and Path(each).is_absolute() for each in paths):
        yield "Some files are outside the project. For other machines, move them in or use a ${VARIABLE}."


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
