"""An integer graph through the generated C, beside the NumPy reference."""

from dataclasses import replace

import numpy as np

from regression.formats import mlf as archive
from regression.graph import Graph
from regression.graph.ops.execute import execute
from regression.targets import boards
from regression.targets import native as toolchain
from regression.targets.boards import generated
from regression.targets.boards.device import settings_for
from regression.toolchains.builtin.codegen import emit, integer
from regression.toolchains.standard.hardware import microcontroller

STRICT_FLAGS = ["-Wall", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
STRICT_GCC = {"compiler": "gcc", "flags": ["-O0", *STRICT_FLAGS]}


def program_of(graph, folder, stage="csim"):
    emit.write_archive(integer.plans(graph), folder / "model.tar")
    return archive.prepare(folder / "model.tar", stage)


def wrong_nodes(graph, inputs, runner):
    """The nodes whose tensor is missing from the runner's dump or differs from the reference's."""
    expected, actual = (execute(graph, inputs, each, dump_level=2) for each in (None, runner))
    return [
        (node.name, dict(node.attrs))
        for node in graph.nodes
        for name in node.outputs
        if name not in actual or not np.array_equal(expected[name], actual[name])
    ]


def wrong_in_csim(graph, inputs, folder, settings=None):
    with toolchain.simulator(program_of(graph, folder), settings) as runner:
        return wrong_nodes(graph, inputs, runner)


def wrong_on_board(graph, inputs, folder, url=boards.DEFAULT, **settings):
    (device,) = boards.parse(url)
    program = program_of(graph, folder, "hardware")
    chip = microcontroller(device, settings_for(device, settings), None)
    with generated.running(program, chip) as runner:
        return wrong_nodes(graph, inputs, runner)


def side_by_side(parts):
    """One graph and its inputs from `{label: (graph, inputs)}`, so that one build serves them all."""
    tensors, nodes, outputs, samples = {}, [], [], {}
    for label, (graph, inputs) in parts.items():
        names = {name: f"{label}/{name}" for name in graph.tensors}
        tensors |= {names[name]: replace(each, name=names[name]) for name, each in graph.tensors.items()}
        for node in graph.nodes:
            ends = {key: tuple(names[name] for name in getattr(node, key)) for key in ("inputs", "outputs")}
            nodes.append(replace(node, name=f"{label}/{node.name}", **ends))
        outputs += [names[name] for name in graph.outputs]
        samples |= {names[name]: inputs[name] for name in graph.inputs}
    return Graph(tensors, tuple(nodes), tuple(samples), tuple(outputs)), samples
