"""Causes for a build with no integer graph: the file's own node is replayed in float, with a fault in it.

No such replay is exact, so only faults far larger than the noise of quantisation are tried.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from regression.core.result import Array, Quantization
from regression.core.trace import Trace
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Divergence, Explained, Explanation, WrongTensor
from regression.diagnose.explainers.attributes import Misreading, misreadings
from regression.diagnose.explainers.replay import replay_each, rivals
from regression.diagnose.layers import shown_in_float
from regression.diagnose.location import Inquiry
from regression.graph import Graph, Node, ops
from regression.graph.ops.host import is_stateful

_MOST_NODES = 4


def fault_in_a_file_node(inquiry: Inquiry, divergences: Sequence[Divergence]) -> Explained:
    if inquiry.isolation is None and (graph := inquiry.graph):
        for divergence in divergences[:_MOST_NODES]:
            if found := _explain(divergence.tensor, graph, inquiry.trace):
                yield divergence, found


def _explain(tensor: WrongTensor, graph: Graph, trace: Trace) -> Explanation | None:
    node = graph.producers.get(tensor.name)
    if node is None or node.on_host or is_stateful(node) or tensor.aligned is None:
        return None
    variables = {name for name in node.inputs if graph.tensors[name].data is None}
    given = shown_in_float(graph, trace, variables)
    actual = tensor.as_values(tensor.aligned).real().reshape(len(tensor.aligned), -1).astype(np.float64)
    if not variables <= given.keys() or actual[0].size != graph.tensors[tensor.name].size:
        return None
    operands = ops.operands(graph, node, given)

    def rows(fault: Misreading) -> Array:
        [result] = ops.run_float(fault.node, graph, [fault.spread(operands[0]), *operands[1:]])
        return result.reshape(len(actual), -1)

    limits, expected = _limits(trace.values(tensor.name).quantization, actual), rows(Misreading("", node))
    found = dict(
        replay_each(_faults(node, graph), lambda pair: rows(pair[1]).clip(*limits), expected, actual)
    )
    if not found:
        return None
    (cause, fault), best = min(found.items(), key=lambda item: item[1].residual)
    is_clear = best.is_proof and {rival for rival, _ in rivals(found, best)} == {cause}
    return Explanation.of(cause, fault.words, f"{best}, in float") if is_clear else None


def _limits(parameters: Quantization | None, seen: Array) -> tuple[float, float]:
    """A wrong result leaves the range that was calibrated, and its saturation must not pass for a clamp."""
    if parameters is None or parameters.axis is not None:
        return -np.abs(seen).max(), np.abs(seen).max()
    codes = np.iinfo(parameters.dtype)
    low, high = parameters.dequantize(np.array([[codes.min, codes.max]], parameters.dtype))[0]
    return low, high


def _faults(node: Node, graph: Graph) -> Iterator[tuple[Cause, Misreading]]:
    yield from ((Cause.ATTRIBUTE, each) for each in misreadings(ops.operator(node, graph), graph, real=True))
    low, high = node.attrs.get("clamp") or (None, None)
    clamps = {"of the fused activation": [None, None], "of the fused activation's upper limit": [low, None]}
    for words, clamp in clamps.items():
        if clamp != [low, high]:
            yield Cause.MISSING_CLAMP, Misreading(words, node.changed({"clamp": clamp}))
    if "bias" in node.arrays:
        yield Cause.MISSING_BIAS, Misreading("", node.changed(bias=np.zeros_like(node.arrays["bias"])))
