"""Runs an adapter in its SDK's Python, 3.7 or later, with NumPy and nothing of this package.

`workers.py` sends this file as source, and all that the SDK prints goes to its log.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import time
import traceback
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator

import numpy as np

if TYPE_CHECKING:
    from regression.core.messages import Parent

STAGES = ("float", "fixed", "csim", "hardware")
NEW_REQUEST = "--- regression: next request ---\n"
_FILLED = ("counters", "layer_counters", "versions", "details")  # the members of a job that a stage fills
_RESTARTED = "REGRESSION_ADAPTER_ENVIRONMENT"

_when_loaded: dict[str, object] = {}  # the state of each file of the SDK, when we first saw it in use
_left_out: list[str] = []  # why statements of the adapter failed on a board


def _versions(adapter: dict[str, Any]) -> dict[str, str]:
    found = dict(adapter["versions"]()) if "versions" in adapter else {}
    for package in adapter.get("PACKAGES", ()):
        from importlib import metadata

        found[package] = metadata.version(package)
    return found


def _state(path: str) -> object:
    """Installed packages can take gigabytes, so their files count by size and time, and others by content."""
    try:
        status = os.stat(path)  # noqa: PTH116
        if path.startswith((sys.prefix + os.sep, sys.base_prefix + os.sep)):
            return [status.st_size, status.st_mtime_ns]
        return _hashed(path, status.st_size, status.st_ctime_ns)
    except OSError:
        return None


@functools.lru_cache(maxsize=None)
def _hashed(path: str, *status: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _declared(adapter: dict[str, Any], file: Path) -> set[str]:
    paths = set()
    depends = adapter.get("DEPENDS", [])
    for name in [depends] if isinstance(depends, (str, Path)) else depends:
        (file.parent / name).stat()  # A misspelt path would otherwise leave old builds in use.
        paths.add(str(file.parent / name))
        for folder, _, names in os.walk(file.parent / name, followlinks=True):
            paths.update(f"{folder}/{each}" for each in names if not each.endswith(".pyc"))
    return paths


def _files_in_use(declared: set[str]) -> list[str]:
    """These, and all that has been imported so far."""
    modules = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    paths = declared | {path for path in modules if isinstance(path, str)}
    for path in paths - _when_loaded.keys():
        _when_loaded[path] = _state(path)
    return sorted(paths)


def _inspect(declared: set[str], asked: list[str]) -> dict[str, Any]:
    changed = any(_state(path) != _when_loaded.get(path) for path in declared | _when_loaded.keys())
    return {
        "loaded": _files_in_use(declared),
        "changed_since_loading": changed,
        "states": [_state(path) for path in asked],
    }


def _fingerprint(adapter: dict[str, Any], file: Path) -> str:
    """Of the SDK: its installed packages, the code that the adapter has imported, and `DEPENDS`."""
    installed = sorted(each.name for folder in sys.path for each in Path(folder).glob("*-info"))
    files = {path: _state(path) for path in _files_in_use(_declared(adapter, file))}
    return hashlib.sha256(repr([sys.version, installed, files]).encode()).hexdigest()


def _describe(adapter: dict[str, Any], file: Path) -> dict[str, Any]:
    constants = {
        key: each
        for key, each in adapter.items()
        if key in ("TAKES", "OPTIONS", "LAYERS", "CAVEAT", "ERRORS", "CHOICES", "FORCES")
    }
    return {
        "functions": [name for name in ("build", *STAGES) if _function(name) in adapter],
        "versions": _versions(adapter),
        "fingerprint": _fingerprint(adapter, file),
        "has_depends": "DEPENDS" in adapter,
        **constants,
    }


def _function(stage: str) -> str:
    """A function named `float` would hide Python's own."""
    return "floating" if stage == "float" else stage


def _tensor(name: str, shape: list[int], dtype: str, index: int | None) -> SimpleNamespace:
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return SimpleNamespace(name=name, shape=tuple(shape), dtype=np.dtype(dtype), nbytes=nbytes, index=index)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def _capture(path: str) -> Iterator[None]:
    """What is printed goes to this file as well as the log, through a process that outlives an abort."""
    _flush()
    log = os.dup(2)
    with subprocess.Popen(["tee", str(path)], stdin=subprocess.PIPE, stdout=log) as tee:
        assert tee.stdin
        try:
            for stream in (1, 2):
                os.dup2(tee.stdin.fileno(), stream)
            yield
        finally:
            _flush()
            for stream in (1, 2):
                os.dup2(log, stream)
            os.close(log)
            with contextlib.suppress(subprocess.TimeoutExpired):  # A server that the SDK started holds it.
                tee.communicate(timeout=10)
            tee.kill()


def _pixel_step(channel: Any) -> float | None:
    """The distance between neighbouring values, if these plainly came from a picture of 8 bits."""
    levels = np.unique(channel)
    if not 32 <= len(levels) <= 256:
        return None
    step = float(np.diff(levels).min())
    steps = (levels - levels[0]) / step
    return step if steps[-1] < 255.5 and np.abs(steps - np.rint(steps)).max() < 0.1 else None


def _pixels(values: Any, mean: Any, std: Any, dtype: str = "uint8", axis: int = 1) -> Any:
    """What a chip that computes `(pixel - mean) / std` must be fed, for its model to see `values`.

    Undoing a wrong mean or std would hide it, so a picture must come out as pixels again. The margins let
    128 stand for 127.5, and 256 for 255.
    """
    shape = [-1 if position == axis else 1 for position in range(values.ndim)]
    raw = values.astype(np.float64) * np.reshape(std, shape or ()) + np.reshape(mean, shape or ())
    is_float = np.dtype(dtype).kind == "f"
    limits = np.iinfo("uint8" if is_float else dtype)
    step = _pixel_step(raw.take(0, axis)) if raw.ndim == 4 else None
    in_range = limits.min - 1.5 <= raw.min() and raw.max() <= limits.max + 1.5
    is_whole = step is None or abs(step / max(1, round(step)) - 1) < 0.01
    if is_float and step is None:
        return raw.astype(dtype)
    if not (in_range and is_whole):
        raise ValueError(
            f"With mean {np.round(mean, 3).tolist()} and std {np.round(std, 3).tolist()} compiled in, "
            f"a sample stands for pixels from {raw.min():.4g} to {raw.max():.4g}"
            + (f" in steps of {step:.3g}" if step else "")
            + f", and the chip takes whole ones from {limits.min} to {limits.max}. Give the case the float "
            "model's own inputs, and the chip the normalisation that makes them"
        )
    return np.clip(np.rint(raw), limits.min, limits.max).astype(dtype)


def _forced(
    job: SimpleNamespace, key: str, sources: dict[str, list[str]], names: dict[str, str] | None = None
) -> list[str]:
    """The tool's tensors that do the work of the nodes which `key` lists, after its own fusing and splitting.

    `sources` has what each of them is computed from, and `names` the model's name where it has another.
    """
    ours = {tensor: (names or {}).get(tensor, tensor) for tensor in sources}
    theirs = {name: tensor for tensor, name in ours.items()}
    pending = []
    for name in getattr(job, key):
        found = [theirs[later] for later in (name, *job.fused_into.get(name, ())) if later in theirs]
        if not found and name in job.fused_into:
            raise ValueError(f"{key} lists the node that makes {name!r}, and the tool has no such layer")
        pending += found[:1]
    # Going back from each, the next tensor that the model's own nodes write belongs to another node.
    ends = {tensor.name for tensor in (*job.inputs, *job.layers, *job.outputs)}
    reached = set()
    while pending:
        tensor = pending.pop()
        if tensor not in reached:
            reached.add(tensor)
            pending += [source for source in sources[tensor] if source in ours and ours[source] not in ends]
    return [tensor for tensor in sources if tensor in reached]


class _AdapterJob(SimpleNamespace):
    """It notes whether the adapter has asked for the case's calibration method."""

    read_method = False

    def __getattribute__(self, name: str) -> Any:
        if name == "calibration_method":
            self.read_method = True
        return super().__getattribute__(name)


def _job(fields: dict[str, Any]) -> SimpleNamespace:
    job = _AdapterJob(capture=_capture, pixels=_pixels, **{key: {} for key in _FILLED}, **fields)
    job.model, job.folder, job.base = (Path(fields[key]) for key in ("model", "folder", "base"))
    job.artifacts = {name: Path(path) for name, path in fields.get("artifacts", {}).items()}
    job.forced = functools.partial(_forced, job)
    job.compiled = job.artifacts.get("compiled")
    for key in ("inputs", "outputs", "layers"):
        setattr(job, key, [_tensor(*row) for row in fields[key]])
    # Mapped, so that samples take memory only while they are read. An adapter may still write to them.
    stacks = fields.get("calibration", {})
    mapped = {name: np.asarray(np.load(path, mmap_mode="c")) for name, path in stacks.items()}
    job.calibration = list(_each_sample(mapped))
    return job


def _each_sample(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for index in range(min(map(len, batch.values()), default=0)):
        yield {name: values[index, ...] for name, values in batch.items()}


def _plain(tensors: Any) -> Any:
    if hasattr(tensors, "items"):
        return {str(name): _numbers(values) for name, values in tensors.items()}
    return [_numbers(each) for each in (tensors if isinstance(tensors, (list, tuple)) else [tensors])]


def _numbers(values: Any) -> Any:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"The adapter yielded {type(values).__name__}. Yield arrays of numbers.")
    return array


def _run(stage: Any, job: SimpleNamespace, parent: Parent, is_timed: bool) -> dict[str, Any]:
    """Samples come in one batch, or one at a time where each depends on the outputs of the last."""
    taken = answered = 0

    def arriving() -> Iterator[dict[str, Any]]:
        nonlocal taken
        while True:
            batch = parent.receive()
            for sample in _each_sample(batch["samples"]):
                taken += 1
                yield sample
            if batch["last"]:
                return
            if answered < taken:
                raise RuntimeError("This model has state. Yield a sample's outputs before taking the next.")

    def timed(part: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for sample in part:
            starts.append(time.perf_counter())
            yield sample

    starts: list[float] = []
    seconds = []
    samples = arriving()
    for part in ([each] for each in samples) if job.restart else [samples]:
        for tensors in stage(job, timed(part)):
            answered += 1
            if answered > taken:
                raise RuntimeError("The adapter yielded more results than it took samples.")
            if answered <= len(starts):
                seconds.append(time.perf_counter() - starts[answered - 1])
            parent.send({"tensors": _plain(tensors)})
    if answered < job.count:
        raise RuntimeError(f"The adapter yielded {answered} results for {job.count} samples.")
    if not all(hasattr(each, "items") for each in job.layer_counters.values()):
        raise TypeError("`job.layer_counters` holds a dict for each tensor, such as {'conv': {'cycles': 9}}.")
    if is_timed and seconds:  # The first sample is often slow, which a median leaves out.
        job.counters.setdefault("seconds_per_sample", sorted(seconds)[(len(seconds) - 1) // 2])
    return {key: getattr(job, key) for key in _FILLED}


def _new_module(file: Path) -> dict[str, Any]:
    def beside(name: str, path: Any, target: Any = None) -> Any:
        return None if path else PathFinder.find_spec(name, [str(file.parent)])

    # Its own folder is searched last, so that an adapter may have the name of the SDK that it imports.
    sys.meta_path.append(SimpleNamespace(find_spec=beside))
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    module = sys.modules["adapter"] = ModuleType("adapter")
    module.__file__ = str(file)
    return vars(module)


def _start_on_board(file: Path, parent: Parent) -> dict[str, Any]:
    """A board lacks the SDK that the adapter imports to compile, so a statement that fails is left out."""
    adapter, tree = _new_module(file), ast.parse(file.read_bytes(), str(file))
    flags = (
        compile(tree, str(file), "exec", dont_inherit=True).co_flags & __future__.annotations.compiler_flag
    )
    for statement in list(tree.body):
        tree.body = [statement]
        try:
            exec(compile(tree, str(file), "exec", flags, dont_inherit=True), adapter)
        except Exception as error:
            _left_out.append(f"line {statement.lineno} failed there with {type(error).__name__}: {error}")
    return adapter


def _start(file: Path, parent: Parent) -> dict[str, Any]:
    adapter = _new_module(file)
    exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), adapter)
    if "environment" in adapter and not os.environ.pop(_RESTARTED, ""):
        # The dynamic loader reads its variables only as a process starts.
        os.environ.update({name: str(value) for name, value in adapter["environment"]().items()})
        os.environ[_RESTARTED] = "1"
        parent.send({"restarting": True})
        parent.restart()
    parent.send(_describe(adapter, file))
    return adapter


def _answer(adapter: dict[str, Any], file: Path, parent: Parent) -> None:
    for request in parent:
        if "inspect" in request:
            parent.send(_inspect(_declared(adapter, file), request["inspect"]))
            continue
        _flush()
        os.write(2, NEW_REQUEST.encode())
        Path(request["cwd"]).mkdir(exist_ok=True)
        os.chdir(request["cwd"])
        for name, content in request.pop("files", {}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content)
        job, call = _job(request["job"]), request["call"]
        function = adapter[_function(call)]
        with _capture(request["log"]) if request.get("log") else contextlib.nullcontext():
            done = function(job) if call == "build" else _run(function, job, parent, call == "hardware")
        os.chdir(os.sep)
        parent.send({"done": done, "read_method": job.read_method})


def serve_on_board(parent: Parent) -> None:
    serve(parent, _start_on_board)


def serve(parent: Parent, start: Callable[[Path, Parent], dict[str, Any]] = _start) -> None:
    file = Path(sys.argv[1])
    try:
        _answer(start(file, parent), file, parent)
    except (Exception, SystemExit) as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each[0] == str(file)]
        text = f"{type(error).__name__}: {error}"
        signal = 0
        if isinstance(error, subprocess.CalledProcessError):
            program = Path(str(error.cmd if isinstance(error.cmd, str) else error.cmd[0])).name
            signal = max(0, -error.returncode)
            ending = f"was killed by signal {signal}" if signal else f"exited with status {error.returncode}"
            text = f"{program} {ending}"
            for captured in filter(None, (error.stdout, error.stderr)):
                os.write(2, captured if isinstance(captured, bytes) else captured.encode())
        missing = isinstance(error, ImportError)
        if _left_out and isinstance(error, (ImportError, NameError, KeyError)):
            text += f", and {'; '.join(_left_out[:5])}"
        parent.send({"error": text, "line": [None, *lines][-1], "crashed": signal > 0, "missing": missing})
        sys.exit(1)
