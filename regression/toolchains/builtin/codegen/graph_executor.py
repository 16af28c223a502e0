"""A plan as the graph executor wants it: graph JSON, parameters, and one packed function for each kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from regression.core.result import Array
from regression.formats.mlf.schema import NO_OPERATION
from regression.toolchains.builtin.codegen.plan import Call, ModulePlan
from regression.toolchains.builtin.codegen.routine import reads


def alone(plan: ModulePlan, call: Call) -> ModulePlan:
    """The call as a plan of its own, in which every tensor is an argument."""
    inputs = call.inputs if call.user is None else tuple(dict.fromkeys(reads(call)))
    values = {
        name: dataclasses.replace(plan.values[name], data=None, alias=None, traced=False)
        for name in (*inputs, *call.outputs)
    }
    if call.user is None:
        # One function serves all its calls, and another may pass different tensors where this repeats one.
        names = [str(index) for index in range(len(inputs) + len(call.outputs))]
        values = {new: values[old] for new, old in zip(names, (*inputs, *call.outputs), strict=True)}
        inputs = tuple(names[: len(inputs)])
        call = Call(call.function, inputs, tuple(names[len(inputs) :]))
    return ModulePlan(plan.name, values, inputs, call.outputs, (call,))


class GraphWriter:
    """Gives the `graph`, its `parameters`, its `sids` and the `workspace_bytes` that those need.

    `functions` holds the plan of each packed function, whose arguments are its inputs, then outputs.
    `_at` gives each value's `[node, output, version]`, and `_storage` its storage id.
    """

    def __init__(self, plan: ModulePlan, prefix: str) -> None:
        self._plan, self._prefix = plan, prefix
        self._nodes: list[dict[str, Any]] = []
        self._rows = [0]
        self._at: dict[str, list[int]] = {}
        self._entries: list[str] = []
        self._storage: dict[str, int] = {}
        self.sids: list[dict[str, Any]] = []
        self._free: list[int] = []
        self.parameters: dict[str, Array] = {}
        self.functions: dict[str, ModulePlan] = {}
        kept = {plan.root(name) for name in plan.outputs}
        last = {plan.root(n): step for step, c in enumerate(plan.calls) for n in (*c.outputs, *reads(c))}
        for name in plan.inputs:
            self._argument(name, name)
        for step, call in enumerate(plan.calls):
            self._call(step, call, kept)
            for name in dict.fromkeys(plan.root(each) for each in (*reads(call), *call.outputs)):
                sid = self._storage[name]
                if last[name] == step and name not in kept and "input_binding" not in self.sids[sid]:
                    self._free.append(sid)
        heads = [self._reference(name) for name in plan.outputs]
        values = [plan.values[name] for name in self._entries]
        self.graph = {
            "nodes": self._nodes,
            "arg_nodes": [index for index, node in enumerate(self._nodes) if node["op"] == "null"],
            "heads": heads,
            "node_row_ptr": self._rows,
            "attrs": {
                "dltype": ["list_str", [value.dtype.name for value in values]],
                "shape": ["list_shape", [list(value.shape) for value in values]],
                "storage_id": ["list_int", [self._storage[name] for name in self._entries]],
                "device_index": ["list_int", [1] * len(values)],
            },
        }
        outputs = {self._storage[name] for name in kept}
        own = [s for s in self.sids if "input_binding" not in s and s["storage_id"] not in outputs]
        self.workspace_bytes: int = sum(each["size_bytes"] for each in own)

    def _add(self, node: dict[str, Any], outputs: Mapping[str, int]) -> None:
        for index, (name, sid) in enumerate(outputs.items()):
            self._at[name], self._storage[name] = [len(self._nodes), index, 0], sid
        self._nodes.append(node)
        self._entries += outputs
        self._rows.append(self._rows[-1] + len(outputs))

    def _operator(self, function: str, inputs: list[list[int]], outputs: Mapping[str, int]) -> None:
        counts = {"num_inputs": str(len(inputs)), "num_outputs": str(len(outputs))}
        attributes = {"func_name": function, "flatten_data": "0", **counts}
        self._add({"op": "tvm_op", "name": function, "attrs": attributes, "inputs": inputs}, outputs)

    def _new_storage(self, name: str, **binding: str) -> int:
        size = self._plan.values[name].nbytes
        self.sids.append({"storage_id": len(self.sids), "size_bytes": size, **binding})
        return len(self.sids) - 1

    def _argument(self, name: str, binding: str) -> None:
        sid = self._new_storage(name, input_binding=binding)
        self._add({"op": "null", "name": binding, "inputs": []}, {name: sid})

    def _reference(self, name: str) -> list[int]:
        value = self._plan.values[name]
        if name not in self._at and value.alias is not None:
            source = self._reference(value.alias)
            if value.shape == self._plan.values[value.alias].shape:
                self._at[name], self._storage[name] = source, self._storage[value.alias]
            else:
                self._operator(NO_OPERATION, [source], {name: self._storage[value.alias]})
        elif name not in self._at:
            assert value.data is not None, f"{name} is read before it is written"
            binding = f"p{len(self.parameters)}"
            while binding in self._plan.inputs:
                binding += "_"
            self.parameters[binding] = value.data.astype(value.dtype, copy=False).reshape(value.shape)
            self._argument(name, binding)
        return self._at[name]

    def _reused_storage(self, name: str) -> int:
        """The smallest free buffer that is large enough, or else the largest one, grown."""
        if not self._free:
            return self._new_storage(name)
        size = self._plan.values[name].nbytes
        spare = {sid: self.sids[sid]["size_bytes"] - size for sid in self._free}
        sid = min(spare, key=lambda each: (spare[each] < 0, abs(spare[each])))
        self._free.remove(sid)
        self.sids[sid]["size_bytes"] = size + max(spare[sid], 0)
        return sid

    def _call(self, step: int, call: Call, kept: set[str]) -> None:
        single = alone(self._plan, call)
        function = f"{self._prefix}_{f'{call.user.symbol}_call{step}' if call.user else call.function}"
        self.functions.setdefault(function, single)
        inputs = [self._reference(name) for name in (single.inputs if call.user else call.inputs)]
        outputs = {n: self._new_storage(n) if n in kept else self._reused_storage(n) for n in call.outputs}
        self._operator(function, inputs, outputs)
