"""`regression diff A B`: compare two sets of tensors."""

from __future__ import annotations

import argparse
import json
import tomllib
from pathlib import Path

import numpy as np

from regression.core.compare import Rule
from regression.core.errors import SettingsError, suggest
from regression.formats import dumps
from regression.formats.dumps.difference import ComparedTensor
from regression.formats.dumps.sets import Stored, of_result
from regression.verdict import goldens

_WHOLE_NUMBERS = ("max_steps", "top_k")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "first", metavar="A", type=Path, help="the expected tensors: a dump, .npz, folder or golden"
    )
    parser.add_argument("second", metavar="B", type=Path, help="the actual tensors")
    parser.add_argument(
        "--map",
        action="append",
        default=[],
        metavar="NAME_IN_A=NAME_IN_B",
        help="pair two names, or give a TOML or JSON file of such pairs; repeatable",
    )
    parser.add_argument("--dtype", type=np.dtype, help="the type in .bin files, if not the other side's")
    parser.add_argument(
        "--task-bits", type=int, default=16, help="for raw PyPTO dumps: 16, or 20 up to r0.2.0"
    )
    parser.add_argument("--stage", help="which of a golden's stages to read (default: its last)")
    parser.add_argument("--require-all", action="store_true", help="fail if any name has no partner")
    limits = parser.add_argument_group("tolerances, as in a case (default: exact)")
    for key in Rule.defaults:
        flag, text = f"--{key.replace('_', '-')}", f"the tolerance `{key}`"
        if key == "exact":
            limits.add_argument(flag, action="store_const", const=True, help=f"{text} (the default)")
        else:
            limits.add_argument(flag, type=int if key in _WHOLE_NUMBERS else float, metavar="N", help=text)


def run(arguments: argparse.Namespace) -> int:
    rule = Rule.parse({key: getattr(arguments, key) for key in Rule.defaults}, "the tolerance options")
    first, second = (_read(path, arguments) for path in (arguments.first, arguments.second))
    renamed = _name_map(arguments.map)
    two_files = all(path.is_file() and path.suffix != ".npz" for path in (arguments.first, arguments.second))
    if two_files and len(first) == len(second) == 1:
        renamed = dict(zip(first, second, strict=True))
    difference = dumps.diff(first, second, rule, renamed=renamed, dtype=arguments.dtype)
    for pair in difference.pairs:
        print(_line(pair))
    for path, unmatched in (
        (arguments.first, difference.only_first),
        (arguments.second, difference.only_second),
    ):
        if unmatched:
            print(f"Unmatched, only in {path} ({len(unmatched)}): {', '.join(unmatched)}")
    failed = sum(not pair.comparison.passed for pair in difference.pairs)
    print(f"{len(difference.pairs)} of {len(first)} tensors compared ({rule}), {failed} failed.")
    if failure := difference.first_failure:
        print(f"First divergence: {failure.name}")
    elif not difference.pairs:
        print("Nothing was compared. Pair the names with --map NAME_IN_A=NAME_IN_B.")
    incomplete = arguments.require_all and (difference.only_first or difference.only_second)
    return 0 if difference.passed and not incomplete else 1


def _read(path: Path, arguments: argparse.Namespace) -> dict[str, Stored]:
    if not goldens.is_golden(path):
        return dumps.read(path, task_bits=arguments.task_bits)
    golden = goldens.read(path)
    stage = arguments.stage or golden.last_stage
    if stage not in golden.stages:
        raise SettingsError(f"{path} has no stage {stage!r}. {suggest(stage, golden.stages)}")
    if partial := [name for name, each in golden.stages[stage].outputs.items() if not each.is_whole]:
        print(f"Not compared, since {path} keeps only a summary of them: {', '.join(partial)}")
    return of_result(golden.result(stage))


def _name_map(options: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for option in options:
        name, equals, other = option.partition("=")
        if equals and not Path(option).is_file():
            pairs[name] = other
        else:
            pairs |= _name_file(Path(option))
    return pairs


def _name_file(path: Path) -> dict[str, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        pairs = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"--map takes NAME_IN_A=NAME_IN_B, or a TOML or JSON file; {path}: {error}"
        ) from None
    if not isinstance(pairs, dict) or not all(isinstance(other, str) for other in pairs.values()):
        raise SettingsError(f'{path} must map names to names, with quotes: "conv.1" = "layer_3".')
    return pairs


def _line(pair: ComparedTensor) -> str:
    comparison = pair.comparison
    if comparison.exact:
        verdict, detail = "equal", f"{comparison.elements} elements"
    elif comparison.passed:
        verdict = "within"
        detail = f"{comparison.mismatches} of {comparison.elements} differ, SNR {comparison.snr_db:.1f} dB"
    else:
        verdict, detail = "FAILED", comparison.message
    name = pair.name if pair.name == pair.other else f"{pair.name} = {pair.other}"
    if pair.note:
        detail += f" ({pair.note})"
    return f"{verdict:<6}  {name}: {detail}"
