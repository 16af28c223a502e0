"""`regression dump extract` and `regression dump save`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from regression.cli import flags
from regression.core.environment import chosen_device, chosen_host
from regression.core.result import STAGES
from regression.formats import dumps
from regression.formats.dumps.saving import FORMS
from regression.verdict import suite_hooks
from regression.verdict.model_case import ModelCase
from regression.verdict.options import RunOptions, parse_samples

_SAMPLES = 2


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    extract = actions.add_parser("extract", help="write the tensors of a PyPTO memory dump as .npy files")
    extract.add_argument("dump", metavar="DUMP", type=Path, help="the binary dump_tensor.txt")
    extract.add_argument("log", metavar="LOG", type=Path, help="the control CPU's log of the same run")
    extract.add_argument("--out", required=True, metavar="DIR", type=Path, help="a new or empty folder")
    extract.add_argument("--text", action="store_true", help="also write each tensor as one number a line")
    extract.add_argument("--max-workers", type=int, metavar="N", help="threads (default: the CPUs, up to 8)")
    extract.add_argument(
        "--task-bits", type=int, default=16, metavar="B", help="16, or 20 up to PyPTO r0.2.0"
    )
    extract.add_argument("--nibble-order", choices=("low", "high"), default="low", help="of 4-bit types")
    extract.set_defaults(handler=_extract)

    save = actions.add_parser("save", help=f"save one stage's tensors, by default for {_SAMPLES} samples")
    flags.add(save, "case")
    save.add_argument("--out", required=True, metavar="PATH", type=Path, help="an .npz file or a folder")
    save.add_argument("--stage", choices=STAGES, default="fixed", help="the stage to run (default: fixed)")
    save.add_argument("--format", choices=FORMS, help="default: npz for such a path, else npy")
    levels = "0 outputs, 1 and CPU nodes, 2 all (default)"
    save.add_argument("--dump-level", type=int, choices=(0, 1, 2), default=2, help=levels)
    flags.add(save, "--inputs", "--samples", "--platform", "--device")
    save.set_defaults(handler=_save)


def _extract(arguments: argparse.Namespace) -> int:
    dump = dumps.read_pypto(
        arguments.dump, arguments.log, task_bits=arguments.task_bits, nibble_order=arguments.nibble_order
    )
    files = dumps.extract(dump, arguments.out, text=arguments.text, max_workers=arguments.max_workers)
    for note in dump.notes:
        print(f"note: {note}", file=sys.stderr)
    sequences = len({file.parent for file in files})
    print(f"Wrote {len(files)} tensors of {sequences} sequence numbers to {arguments.out}.")
    return 0


def _save(arguments: argparse.Namespace) -> int:
    case, stage = flags.case(arguments), arguments.stage
    limit = parse_samples(arguments.samples or ()).get(stage, _SAMPLES)
    device = chosen_device(arguments.device, needed=stage == "hardware")
    hook = suite_hooks.load(suite_hooks.conftests_of(case))
    model_case = ModelCase(case, None, device, RunOptions(host=chosen_host(None)), hook=hook)
    samples = range(model_case.count)[: None if limit == "all" else limit]
    result = model_case.model.run(stage, model_case.samples.take(samples), arguments.dump_level)
    dumps.save(result, arguments.out, arguments.format)
    print(f"Wrote {len(result.fixed | result.floats)} tensors of the {stage} stage to {arguments.out}.")
    return 0
