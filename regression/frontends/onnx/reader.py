"""An ONNX file as a source graph.

The graph is built, fused and checked. Whatever then cannot be on the device moves to the host, and the
graph is built again, until nothing moves.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from regression.core.errors import SettingsError, suggest
from regression.core.ir import Graph
from regression.frontends import walks
from regression.frontends.description import NoKernelError, Shapes
from regression.frontends.onnx import codes, fusion, host, placement, propagation, tables, verification
from regression.frontends.onnx.builder import Builder
from regression.frontends.onnx.draft import Draft
from regression.frontends.onnx.file import ModelFile
from regression.frontends.onnx.operators import map_operator
from regression.frontends.onnx.placement import Move, Placement
from regression.frontends.onnx.trace import TracedModel, trace
from regression.frontends.precision import better_on_host
from regression.graph import widening


def read(path: Path, shapes: Shapes, force_float: Collection[str]) -> Graph:
    traced = trace(ModelFile.load(path), shapes)
    verification.check_trace(traced)
    forced = {_forced_node(traced, name) for name in force_float}
    plan = Placement(traced)
    while True:
        builder = _translate(traced, plan)
        draft = builder.draft
        moves = _refine(draft)
        graph = draft.graph()
        # Forced nodes go last: the rules would otherwise leave on the device what they protect without them.
        moves = moves or placement.joined(draft, better_on_host(graph)) or _forced(draft, forced)
        if not moves:
            differing = verification.differing_nodes(traced, graph, builder.approximate)
            if not differing:
                widening.named(graph, "force_float", forced)  # It refuses one that left no node to move.
                return graph
            moves = [Move([node], "its rewritten form does not match the file") for node in differing]
        for nodes, reason in moves:
            plan.keep_on_host([name for node in nodes for name in draft.file_nodes(node)], reason)


def _translate(traced: TracedModel, plan: Placement) -> Builder:
    builder = Builder(traced, codes.code_parameters(traced.file, traced.constant))
    for op in traced.live_ops:
        if group := plan.groups.get(op.name):
            if op is group.ops[-1]:
                host.add_cpu_node(builder, *group)
            continue
        before = len(builder.draft.nodes)
        try:
            map_operator(builder, op)
        except NoKernelError as error:
            for node in builder.draft.nodes[before:]:
                del builder.draft.origins[node.name]
            del builder.draft.nodes[before:]
            host.add_cpu_node(builder, op, [op], str(error))
    for name in traced.file.outputs:
        if name not in builder.draft.tensors or builder.draft.tensors[name].data is not None:
            host.add_constant_output(builder, name)
    builder.draft.nodes = walks.behind(builder.draft.nodes, traced.file.outputs)
    return builder


def _refine(draft: Draft) -> list[Move]:
    """Fuse, settle the file's own quantisation, and return what cannot stay on the device, with why."""
    fusion.fuse_neighbours(draft)
    tables.fuse_tables(draft)
    propagation.propagate(draft)
    if not propagation.is_fully_quantized(draft):
        return placement.without_kernel(draft)
    propagation.widen_results(draft)
    propagation.quantize_on_host(draft)
    return placement.without_kernel(draft) + propagation.left_in_float(draft)


def _forced_node(traced: TracedModel, name: str) -> str:
    """A node may be named by its own name or by a tensor that it makes."""
    nodes = {output: op.name for op in traced.live_ops for output in op.outputs}
    nodes |= {op.name: op.name for op in traced.live_ops}
    if name not in nodes:
        raise SettingsError(
            f"force_float: {traced.file.path} computes no node {name!r}. {suggest(name, nodes)}"
        )
    return nodes[name]


def _forced(draft: Draft, names: set[str]) -> list[Move]:
    named = [node for node in draft.nodes if not names.isdisjoint(draft.file_nodes(node))]
    return [Move([node], "force_float names it") for node in named if not node.on_host]
