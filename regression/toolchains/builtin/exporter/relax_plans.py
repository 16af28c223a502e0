"""A Relax module as a plan: fuse it, then read `main` as a flat list of calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from regression.core.errors import SettingsError, UnsupportedInModelLibraryFormatError, suggest
from regression.formats.mlf import csource
from regression.graph import unused_name
from regression.model.kernels import UserCode
from regression.toolchains.builtin.codegen.plan import Call, ModulePlan, Value
from regression.toolchains.builtin.exporter.inlining import inline_elementwise
from regression.toolchains.builtin.exporter.ordering import LEGALIZERS
from regression.toolchains.builtin.exporter.tir_plans import require_cpu, static_value

TVM_ERRORS = (RuntimeError, ValueError, TypeError, AssertionError, LookupError, AttributeError)
"""TVM raises whichever built-in error its C++ or Python names."""

_Names = str | list["_Names"]
"""The value that a Relax expression stands for, or a tuple of them."""


def reason(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def user_call(key: str, arguments: Sequence[Any], result: Any) -> Any:
    """A call of the user's kernel `key` on the tensors among `arguments`, giving a result of that type."""
    tensors = [tensor for each in arguments for tensor in _tensors(each)]
    types = list(result.fields) if isinstance(result, relax.TupleType) else result
    return relax.call_dps_packed(key, relax.Tuple(tensors), types)


def _tensors(expression: Any) -> Iterator[Any]:
    if isinstance(expression, relax.Tuple):
        for field in expression.fields:
            yield from _tensors(field)
    elif isinstance(getattr(expression, "ty", None), relax.TensorType):
        yield expression


def plan(
    name: str,
    module: Any,
    kernels: Mapping[str, UserCode],
    parameters: Mapping[str, Any],
    output_names: Sequence[str] = (),
) -> ModulePlan:
    """`parameters` binds inputs of `main` to constants."""
    module = _with_main(module)
    text = module.script()
    names = [each.name for each in module["main"].params]
    if unknown := sorted(parameters.keys() - set(names)):
        raise SettingsError(f"params: main has no input {unknown[0]!r}. {suggest(unknown[0], names)}")
    for each in module["main"].params:
        if each.name not in parameters:
            _value(each.name, each.ty, f"Input {each.name!r}")
    try:
        module = _fused(_with_user_calls(module, kernels), parameters)
    except TVM_ERRORS as error:
        raise UnsupportedInModelLibraryFormatError(
            f"Module {name!r} cannot be lowered: {reason(error)}"
        ) from error
    return _RelaxReader(module, kernels, output_names).plan(name, text)


def _with_main(module: Any) -> Any:
    """A copy whose entry function is `main`, and whose other functions are free to be inlined."""
    functions = {var.name_hint: each for var, each in module.functions.items()}
    entries = [name for name, each in functions.items() if isinstance(each, relax.Function)]
    if "main" not in entries and len(entries) != 1:
        raise SettingsError(f"The module has the Relax functions {entries} and no `main`. Name one so.")
    entry = "main" if "main" in entries else entries[0]
    copy = module.clone()
    for name, function in functions.items():
        if isinstance(function, tirx.PrimFunc):
            require_cpu(function.attrs.get("target"), f"Function {name}")
        copy[name] = function.without_attr("global_symbol")
    copy["main"] = functions[entry].with_attr("global_symbol", "main")
    return copy


def _with_user_calls(module: Any, kernels: Mapping[str, UserCode]) -> Any:
    """A kernel's key is the name of a variable in `main`, or of a function that `main` calls."""
    if not kernels:
        return module
    main, builder = module["main"], relax.BlockBuilder(module)
    known: dict[str, None] = {}

    def replaced(binding: Any) -> Any:
        call = binding.value
        if not isinstance(call, relax.Call):
            return binding
        callee, arguments = (call.args[0], call.args[1:2]) if _is_kernel_call(call) else (call.op, call.args)
        names = [binding.var.name, *filter(None, [_function_name(callee)])]
        known.update(dict.fromkeys(names))
        key = next((each for each in names if each in kernels), None)
        if key is None:
            return binding
        return relax.VarBinding(binding.var, builder.normalize(user_call(key, arguments, binding.var.ty)))

    blocks = [type(block)([replaced(each) for each in block.bindings]) for block in main.body.blocks]
    if unknown := kernels.keys() - known.keys():
        key = min(unknown)
        raise SettingsError(f"kernels: the module has no node or function {key!r}. {suggest(key, known)}")
    body = builder.normalize(relax.SeqExpr(blocks, main.body.body))
    module["main"] = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    return module


def _is_kernel_call(call: Any) -> bool:
    return getattr(call.op, "name", None) in ("relax.call_tir", "relax.call_dps_packed")


def _function_name(callee: Any) -> str | None:
    if isinstance(callee, relax.ExternFunc):
        return str(callee.global_symbol)
    return str(callee.name_hint) if isinstance(callee, relax.GlobalVar) else None


def _fused(module: Any, parameters: Mapping[str, Any]) -> Any:
    steps = relax.transform
    if parameters:
        module = steps.BindParams("main", dict(parameters))(module)
    for step in (
        steps.InlinePrivateFunctions(),
        steps.ConvertToDataflow(1),
        steps.DecomposeOpsForInference(),
        steps.CanonicalizeBindings(),
        steps.FoldConstant(),
        steps.LegalizeOps(LEGALIZERS),
        steps.AnnotateTIROpPattern(),
        steps.FoldConstant(),
        steps.DeadCodeElimination(),
        steps.FuseOps(),
        steps.FuseTIR(),
        steps.DeadCodeElimination(),
    ):
        module = step(module)
    return module


def _value(name: str, kind: Any, where: str) -> Value:
    if not isinstance(kind, relax.TensorType):
        raise UnsupportedInModelLibraryFormatError(f"{where} is {kind}, and an archive passes only tensors.")
    require_cpu(kind.vdevice.target if kind.vdevice else None, where)
    shape = kind.shape.values if isinstance(kind.shape, relax.ShapeExpr) else None
    return static_value(name, shape, kind.dtype, where)


def _flat(names: _Names) -> list[str]:
    return [names] if isinstance(names, str) else [name for each in names for name in _flat(each)]


class _RelaxReader:
    def __init__(self, module: Any, kernels: Mapping[str, UserCode], output_names: Sequence[str]) -> None:
        self._module, self._kernels, self._output_names = module, kernels, output_names
        self._values: dict[str, Value] = {}
        self._bound: dict[Any, _Names] = {}
        self._calls: list[Call] = []
        self._functions: dict[str, Any] = {}
        self._symbols: dict[str, str] = {}

    def plan(self, name: str, text: str) -> ModulePlan:
        main = self._module["main"]
        for each in main.params:
            self._bound[each] = self._add(_value(each.name, each.ty, f"Input {each.name!r}"))
        inputs = tuple(self._values)
        for binding in (each for block in main.body.blocks for each in block.bindings):
            self._bound[binding.var] = self._evaluate(binding.value, binding.var.name)
        results = _flat(self._evaluate(main.body.body, "the result"))
        names = self._output_names or [f"output{i if len(results) > 1 else ''}" for i in range(len(results))]
        outputs = tuple(
            source if source == wanted else self._add(self._alias(wanted, source))
            for wanted, source in zip(names, results, strict=True)
        )
        return ModulePlan(name, self._values, inputs, outputs, tuple(self._calls), self._functions, text)

    def _alias(self, name: str, source: str) -> Value:
        return dataclasses.replace(self._values[source], name=name, alias=source, data=None)

    def _add(self, value: Value) -> str:
        name = unused_name(value.name, self._values)
        self._values[name] = dataclasses.replace(value, name=name)
        return name

    def _evaluate(self, expression: Any, variable: str) -> _Names:
        if isinstance(expression, relax.Var):
            return self._bound[expression]
        if isinstance(expression, relax.Tuple):
            return [self._evaluate(each, variable) for each in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return self._evaluate(expression.tuple_value, variable)[int(expression.index)]
        if isinstance(expression, tvm.ir.Constant) and isinstance(expression.ty, relax.TensorType):
            value = _value("%constant", expression.ty, f"A constant of {variable!r}")
            data = np.asarray(expression.value.numpy())
            return self._add(dataclasses.replace(value, name=f"%constant{len(self._values)}", data=data))
        if isinstance(expression, relax.Call) and _is_kernel_call(expression):
            return self._call(expression, variable)
        what = getattr(getattr(expression, "op", None), "name", type(expression).__name__)
        callee = next(filter(None, map(_function_name, getattr(expression, "args", ()))), None)
        raise UnsupportedInModelLibraryFormatError(
            f"{variable!r} is computed by {callee or what}, which needs TVM's virtual machine. An archive "
            "holds a fixed list of kernel calls: no control flow, data-dependent shapes or library calls."
        )

    def _call(self, call: Any, variable: str) -> _Names:
        callee = str(_function_name(call.args[0]))
        is_tuple = isinstance(call.ty, relax.TupleType)
        where = f"The result of {callee} ({variable!r})"
        kinds = call.ty.fields if is_tuple else [call.ty]
        outputs = tuple(self._add(_value(f"%{variable}", each, where)) for each in kinds)
        inputs = tuple(_flat(self._evaluate(call.args[1], variable)))
        if isinstance(call.args[0], relax.GlobalVar):
            self._calls.append(Call(self._symbol(callee), inputs, outputs))
        elif callee in self._kernels:
            self._calls.append(Call(None, inputs, outputs, callee, self._kernels[callee], inputs))
        else:
            raise UnsupportedInModelLibraryFormatError(
                f"{variable!r} calls the external function {callee!r}. Give its C in `kernels`."
            )
        return list(outputs) if is_tuple else outputs[0]

    def _symbol(self, callee: str) -> str:
        """Old TVM began every operator function's name with `fused_`."""
        if callee not in self._symbols:
            symbol = unused_name("fused_" + csource.sanitize(callee).removeprefix("fused_"), self._functions)
            self._symbols[callee], self._functions[symbol] = symbol, inline_elementwise(self._module[callee])
        return self._symbols[callee]
