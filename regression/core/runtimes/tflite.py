"""A model in LiteRT or TFLite Micro.

A runtime's refusal is a `RuntimeError`, its crash a `CrashError` and its hang a `HangError`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from regression.core.errors import ModelError
from regression.core.result import Array
from regression.core.worker import CrashError, Remote

_OPTIMISED = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
_MICRO_ARENA_BYTES = 1 << 26
_RECURRENT = ("SVDF", "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_SVDF_STATE = 4  # its position among the operator's inputs


def litert() -> Any:
    """The `ai_edge_litert` package, with its schema loaded. That part is pure Python."""
    try:
        import ai_edge_litert.schema_py_generated
    except ImportError as error:
        raise ModelError(
            f"TFLite models need LiteRT, which cannot be imported ({error}). "
            "Install it with: pip install 'pytest-npu-regression[tflite]'"
        ) from None
    return ai_edge_litert


class TfliteSession:
    """An interpreter of this `kind` in the worker, which keeps every tensor after a run."""

    def __init__(self, kind: type[_LiteRt | _Micro], *arguments: object, stateful: bool) -> None:
        self.name, self.label, self.distribution = kind.name, kind.label, kind.distribution
        self.stateful, self._remembers = stateful, False
        self._new_interpreter = functools.partial(Remote, kind.label, kind, *arguments)
        self._remote = self._new_interpreter()
        self.inputs: list[tuple[Array, Any]] = self._remote.call("inputs")
        """The shape and type of each."""
        self.float_types = [dtype if np.dtype(dtype).kind == "f" else None for _, dtype in self.inputs]

    def reset(self) -> None:
        # Only a new interpreter is sure to forget: LiteRT's own reset leaves resource variables as they are.
        if self._remembers:
            self._remote, self._remembers = self._new_interpreter(), False

    def run_each(self, samples: Sequence[Sequence[Array]], *, apart: bool = False) -> list[list[Array]]:
        """One sample after the other, or `apart`, each from a reset."""
        if apart and self.stateful:
            results = []
            for sample in samples:
                self.reset()
                results.append(self.run(sample))
            return results
        continues, self._remembers = self._remembers, self.stateful
        if continues and self._remote.is_lost:
            raise CrashError(f"{self.name} lost the model's state when its process ended. Run it again.")
        return self._remote.call_each("run", map(self._shaped, samples), repeatable=not continues)

    def _shaped(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(inputs, self.inputs, strict=True)
        return tuple(np.asarray(values, order="C").reshape(shape) for values, (shape, _) in pairs)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.run_each([inputs])[0]

    def tensors(self, indices: Sequence[int]) -> list[Array]:
        """As the last run left them."""
        if self._remote.is_lost:
            raise CrashError(f"{self.name} lost the model's tensors when its process ended. Run it again.")
        return list(self._remote.call("tensors", indices, repeatable=False))


def open_tflite(
    model: bytes,
    *,
    reference: bool = True,
    stateful: bool = False,
    threads: int = 1,
    micro_first: bool = False,
) -> TfliteSession:
    """The first runtime that takes a model: LiteRT, or else TFLite Micro if it is installed.

    LiteRT's `reference` kernels give the same integers on every processor, but they lack a few operators.
    `micro_first` reverses the order, for operators that firmware would run.
    """
    parsed = litert().schema_py_generated.Model.GetRootAs(model)
    has_micro = importlib.util.find_spec("tflite_micro") is not None
    if micro_first and has_micro and (in_micro := _open_micro(model, parsed)):
        return in_micro
    resolvers = ["BUILTIN_REF", _OPTIMISED] if reference else [_OPTIMISED]
    refusal = ""
    if _has_narrow_svdf(parsed):  # LiteRT would take that state for 16 bits, and write past its end.
        resolvers, refusal = [], "LiteRT has no kernel for an SVDF with 8-bit state."
    is_recurrent = bool(_operators(parsed, _RECURRENT))
    for resolver in resolvers:
        try:
            session = TfliteSession(_LiteRt, model, resolver, threads, stateful=stateful or is_recurrent)
            # The recurrent kernels refuse some types and activations only when they run.
            return _tried(session) if is_recurrent else session
        except CrashError as error:
            refusal = str(error)
        except RuntimeError as error:
            refusal = f"LiteRT refuses it: {' '.join(str(error).split())}"
    if not has_micro:
        raise ModelError(
            f"{refusal} If only TFLite Micro has its operators, run: pip install --pre tflite-micro"
        )
    if in_micro := _open_micro(model, parsed):
        return in_micro
    raise ModelError(f"{refusal} TFLite Micro cannot run it either.")


def _open_micro(model: bytes, parsed: Any) -> TfliteSession | None:
    main = parsed.Subgraphs(0)
    with contextlib.suppress(CrashError, RuntimeError):  # It refuses some models by aborting.
        # Its custom operators keep their state where the file does not show it.
        return _tried(TfliteSession(_Micro, model, main.InputsLength(), main.OutputsLength(), stateful=True))
    return None


def _tried(session: TfliteSession) -> TfliteSession:
    session.run([np.ones(shape, dtype) for shape, dtype in session.inputs])
    session.reset()
    return session


def _operators(parsed: Any, kinds: Sequence[str]) -> list[tuple[Any, Any]]:
    """Those of these kinds, each with its subgraph."""
    numbers = [getattr(litert().schema_py_generated.BuiltinOperator, kind) for kind in kinds]
    codes = map(parsed.OperatorCodes, range(parsed.OperatorCodesLength()))
    wanted = {
        n for n, code in enumerate(codes) if max(code.BuiltinCode(), code.DeprecatedBuiltinCode()) in numbers
    }
    return [
        (subgraph, operator)
        for subgraph in map(parsed.Subgraphs, range(parsed.SubgraphsLength() if wanted else 0))
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength()))
        if operator.OpcodeIndex() in wanted
    ]


def _has_narrow_svdf(parsed: Any) -> bool:
    narrow = litert().schema_py_generated.TensorType.INT8
    return any(
        subgraph.Tensors(operator.Inputs(_SVDF_STATE)).Type() == narrow
        for subgraph, operator in _operators(parsed, ["SVDF"])
        if operator.InputsLength() > _SVDF_STATE and operator.Inputs(_SVDF_STATE) >= 0
    )


class _LiteRt:
    name, label, distribution = "litert", "LiteRT", "ai-edge-litert"

    def __init__(self, model: bytes, resolver: str, threads: int) -> None:
        module = importlib.import_module("ai_edge_litert.interpreter")
        with warnings.catch_warnings(action="ignore"):  # that keeping tensors costs memory
            self._interpreter = module.Interpreter(
                model_content=model,
                num_threads=threads,
                experimental_op_resolver_type=module.OpResolverType[resolver],
                experimental_preserve_all_tensors=True,
            )
        self._interpreter.allocate_tensors()
        self._inputs = self._interpreter.get_input_details()
        self._outputs = [each["index"] for each in self._interpreter.get_output_details()]

    def inputs(self) -> list[tuple[Array, Any]]:
        return [(each["shape"], each["dtype"]) for each in self._inputs]

    def run(self, *inputs: Array) -> list[Array]:
        for details, values in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(details["index"], values)
        self._interpreter.invoke()
        return self.tensors(self._outputs)

    def tensors(self, indices: Sequence[int]) -> list[Array]:
        return [np.asarray(self._interpreter.get_tensor(index)) for index in indices]


class _Micro:
    """Its Python class cannot count a model's inputs and outputs."""

    name, label, distribution = "tflite-micro", "TFLite Micro", "tflite-micro"

    def __init__(self, model: bytes, input_count: int, output_count: int) -> None:
        runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
        keep_all = runtime.InterpreterConfig.kPreserveAllTensors
        self._interpreter = runtime.Interpreter.from_bytes(
            model, arena_size=_MICRO_ARENA_BYTES, intrepreter_config=keep_all
        )
        self._inputs = [self._interpreter.get_input_details(n) for n in range(input_count)]
        self._output_count = output_count

    def inputs(self) -> list[tuple[Array, Any]]:
        return [(each["shape"], each["dtype"]) for each in self._inputs]

    def run(self, *inputs: Array) -> list[Array]:
        for position, values in enumerate(inputs):
            self._interpreter.set_input(values, position)
        self._interpreter.invoke()
        return [np.array(self._interpreter.get_output(n)) for n in range(self._output_count)]

    def tensors(self, indices: Sequence[int]) -> list[Array]:
        return [np.array(self._interpreter.GetTensor(index, 0)["tensor_data"]) for index in indices]
