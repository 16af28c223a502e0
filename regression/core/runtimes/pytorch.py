"""PyTorch, in a process of its own that serves this whole one. A refusal is a `RuntimeError`."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
import threading
from typing import Any

from regression.core import process, worker
from regression.core.environment import Installation
from regression.core.errors import ModelError
from regression.core.messages import BOOTSTRAP
from regression.core.runtimes import pytorch_worker

_lock = threading.Lock()


class PyTorch:
    """One interpreter's torch. `versions` are those of its packages."""

    def __init__(self, python: str) -> None:
        shut_out = () if python == sys.executable else Installation.SHUT_OUT
        environment = {name: value for name, value in os.environ.items() if name not in shut_out}
        self.child = process.Child([python, *BOOTSTRAP], env=environment)
        atexit.register(self.child.end)
        seconds = worker.time_limit()
        try:
            self.versions: dict[str, str] = self.child.load(pytorch_worker, seconds)
        except process.ChildEndedError as ended:
            raise worker.failure(f"PyTorch in {python}", ended.finished, seconds) from None

    def call(self, function: str, *arguments: object) -> Any:
        """A function of `pytorch_worker`."""
        seconds = worker.time_limit()
        with _lock:
            self.child.send([function, arguments])
            try:
                answer = self.child.receive(seconds)
            except process.ChildEndedError as ended:
                raise worker.failure("PyTorch", ended.finished, seconds) from None
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]


_started: dict[tuple[int, str], PyTorch] = {}  # by owner too: a forked copy starts one of its own


def pytorch(*, exports: bool = False) -> PyTorch:
    """The user's own if there is one, or else ExecuTorch's. One that `exports` can write ONNX."""
    key = os.getpid(), _python(["torch", "onnxscript"] if exports else ["torch"])
    if key not in _started or not _started[key].child.is_running:
        _started[key] = PyTorch(key[1])
    return _started[key]


def _python(packages: list[str]) -> str:
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    if not missing:
        return sys.executable
    if (pinned := Installation("executorch")).stamp.exists():
        return str(pinned.python)
    wanted = "torch onnxscript" if "torch" in missing else "onnxscript"
    raise ModelError(
        f"A PyTorch model needs {' and '.join(missing)}, which this Python lacks. "
        f"Run `pip install {wanted}`, or for an environment of its own, "
        "`regression toolchains install executorch`."
    ).of_set_up()
