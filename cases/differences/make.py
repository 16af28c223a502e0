"""Writes the models that no sweep found: `python -m cases.differences.make`."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from tests.support import projects
from tests.support.tflite import FileBuilder

SAME, VALID, RELU = 0, 1, 1


def max_pool(case, before, after, window, stride, **options):
    file = FileBuilder()
    x = file.input(1, *before, 2, name="x")
    y = file.output(1, *after, 2, like=x, name="y")
    geometry = {"filterHeight": window[0], "filterWidth": window[1], "strideH": stride, "strideW": stride}
    file.operator("MAX_POOL_2D", [x], y, "Pool2D", **geometry, **options)
    file.save(Path(__file__).with_name(case) / "model.tflite")


def padded_mean():
    folder = Path(__file__).with_name("padded_mean")
    nodes = [
        helper.make_node("Pad", ["x", "pads"], ["padded"]),
        helper.make_node("GlobalAveragePool", ["padded"], ["y"]),
    ]
    pads = {"pads": np.array([0, 0, 0, 0, 0, 0, 1, 1])}
    onnx.save(projects.assemble(nodes, {"x": [1, 4, 8, 8]}, {"y": [1, 4, 1, 1]}, pads), folder / "model.onnx")
    np.savez(
        folder / "inputs.npz", x=np.random.default_rng(0).normal(1, 1, (2, 1, 4, 8, 8)).astype(np.float32)
    )


if __name__ == "__main__":
    padded_mean()
    max_pool(
        "tosa_pool_activation",
        (6, 6),
        (3, 3),
        window=(2, 2),
        stride=2,
        padding=VALID,
        fusedActivationFunction=RELU,
    )
    max_pool("tosa_long_stride", (2, 1), (1, 1), window=(1, 2), stride=3, padding=SAME)
