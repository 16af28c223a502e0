"""The `regression` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`.

One that has actions gives each its own function as `handler`, and needs no `run`.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from regression import __version__
from regression.core.errors import OUT_OF_MEMORY, AccumulatorOverflowError, DeviceError, RegressionError
from regression.core.masking import masked
from regression.core.process import debugging

COMMANDS = {
    "check": "run one model or case through all stages",
    "init": "start a suite in this folder",
    "add": "measure a model and add it as a case",
    "inspect": "list a model's inputs, outputs, operators and CPU nodes",
    "run": "run a model once on a device",
    "mutate": "inject faults into the kernels and list those that a case misses",
    "tune": "find the cheapest settings with which a case meets its limits",
    "sweep": "run generated models on a toolchain, and list what it gets wrong",
    "diff": "compare two sets of tensors",
    "dump": "extract or save tensor dumps",
    "convert": "convert tensors to and from a chip's file formats",
    "mlf": "export, inspect, check and compare Model Library Format archives",
    "report": "merge results and render reports",
    "goldens": "list goldens and prune orphans",
    "cache": "show, verify, trim or clear the build cache",
    "toolchains": "list and install vendors' toolchains",
    "firmware": "write the agent's C files, for a firmware that is built elsewhere",
    "doctor": "say which compilers, emulators, drivers and boards are usable",
}


class _MaskedStream:
    """Whatever a command prints passes through this."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(masked(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0 on success, 1 on a failed check or device, 2 on bad input."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="regression", description="Bit-true tests for models on NPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = importlib.import_module(f"regression.cli.{name}")
            subparser.set_defaults(handler=getattr(module, "run", None))
            module.configure(subparser)
    arguments = parser.parse_args(words)
    # A cancelled CI job is ended this way, and must clean up as Ctrl-C does.
    on_termination = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.redirect_stdout(_MaskedStream(sys.stdout)):
            status = int(arguments.handler(arguments))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, `head` say, has what it wants. Python's own flush at exit would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (RegressionError, OSError) as error:
        if debugging():
            raise
        text = str(error)
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename}: {error.strerror}."
        print(f"regression {words[0]}: {masked(text)}", file=sys.stderr)
        return 1 if isinstance(error, DeviceError | AccumulatorOverflowError) else 2
    except MemoryError:
        print(f"regression {words[0]}: {OUT_OF_MEMORY}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_termination)
    return status
