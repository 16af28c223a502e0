"""`regression inspect`: what a model takes and gives, and which parts of it will not run on the device."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from regression import frontends
from regression.cli import flags
from regression.frontends import Description, FilePort, sources
from regression.frontends.description import shape_text
from regression.graph import Graph, ops
from regression.graph.lowering import needs_calibration
from regression.graph.segments import in_fewest_segments, segments
from regression.report.terminal import aligned


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model file")
    flags.add(parser, "--shape")
    add("--force-float", action="append", default=[], metavar="NODE", help="as the case key force_float")
    add("--nodes", action="store_true", help="also list every node after fusion")


def run(arguments: argparse.Namespace) -> int:
    path, program = sources.prepare(arguments.model.absolute())
    declared = frontends.describe(path)
    # As in a case with no samples, a dynamic first dimension is a batch of one.
    shapes = {
        port.name: [size or 1 for size in port.shape]
        for port in declared.inputs
        if None not in port.shape[1:]
    }
    shapes |= flags.shapes(arguments.shape)
    settled = frontends.describe(path, shapes)
    file_format = "pt2 as exported to onnx" if program else declared.format
    print(f"{arguments.model}: {file_format}, {_kind(declared)}")
    _section("External data", [[str(file)] for file in declared.files])
    _section("Inputs", list(map(_port, declared.inputs, settled.inputs)))
    _section("Outputs", list(map(_port, declared.outputs, settled.outputs)))
    _section("Signatures that are not run", [[name] for name in declared.other_signatures])
    print(f"\nOperators\n  {_counts(declared.operators)}\n")
    if declared.compiled:
        print("For the layers and CPU nodes, inspect the model that Vela was run on.")
    elif unsettled := [port.name for port in declared.inputs if port.name not in shapes]:
        print(f"The CPU nodes depend on the dynamic dimensions. Give --shape for: {', '.join(unsettled)}")
    else:
        _graph(frontends.read_graph(path, shapes, arguments.force_float), arguments.nodes)
    return 0


def _kind(description: Description) -> str:
    if description.compiled:
        return "compiled by Vela"
    return "quantised" if description.quantized else "float"


def _port(declared: FilePort, settled: FilePort) -> list[str]:
    shape = shape_text(settled.shape)
    if None in declared.shape and declared.shape != settled.shape:
        shape = f"{shape_text(declared.shape)} as {shape}"
    row = [declared.name, declared.dtype.name, shape]
    if (codes := declared.quantization) is None:
        return [*row, ""]
    if codes.axis is not None:
        return [*row, f"{codes.scale.size} scales on axis {codes.axis}"]
    return [*row, f"scale {codes.scale:.8g}, zero point {codes.zero_point}"]


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in sorted(counts.items())) or "none"


def _graph(graph: Graph, every_node: bool) -> None:
    ordered = Graph(graph.tensors, in_fewest_segments(graph.nodes), graph.inputs, graph.outputs)
    macs = {node: ops.macs(node, graph) for node in graph.nodes}
    device = [node for node in graph.nodes if not node.on_host]
    total = sum(macs.values())
    on_device = ops.device_share(graph, [node.name for node in graph.nodes if node.op == "cpu"])
    if on_device is None:
        share = ", and work on the host that cannot be counted"
    else:
        share = f", {on_device:.1%} on the device" if total else ""
    print(f"Multiply-accumulates per sample: {total:,}{share}")
    print(f"Device kernels: {_counts(Counter(node.op for node in device))}")
    print(f"Device segments: {len(segments(ordered))}")
    print(f"Calibration samples: {'needed' if needs_calibration(graph) else 'not needed'}")
    on_host = [[node.name, node.file_op, node.attrs["reason"]] for node in graph.nodes if node.op == "cpu"]
    print(f"CPU nodes: {len(on_host) or 'none'}")
    _section("", on_host)
    if every_node:
        rows = [
            [
                node.name,
                node.op,
                " ".join(shape_text(graph.tensors[name].shape) for name in node.outputs),
                f"{macs[node]:,} MACs" if macs[node] else "",
                f"with {', '.join(node.covers)}" if node.covers else "",
            ]
            for node in graph.nodes
        ]
        _section("Nodes", rows)


def _section(title: str, rows: Sequence[Sequence[str]]) -> None:
    if rows and title:
        print(f"\n{title}")
    for line in aligned(rows):
        print(f"  {line}")
