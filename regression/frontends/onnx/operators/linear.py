"""Convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from regression.core.result import Array
from regression.frontends.onnx import codes
from regression.frontends.onnx.builder import NodeSite, require
from regression.frontends.onnx.operators import windows
from regression.frontends.onnx.operators.movement import emit_transpose


def _conv(site: NodeSite) -> None:
    transposed, groups = site.op.type == "ConvTranspose", site.attribute("group", 1)
    geometry = windows.axes(site, site.shape(1)[2:], transposed)

    def arrange(weights: Array) -> Array:
        if transposed:  # [I, O/groups, ...] to [O, I/groups, ...]
            grouped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
            weights = grouped.reshape(-1, *grouped.shape[2:])
        return np.moveaxis(weights if weights.ndim == 4 else weights[:, :, None], 1, -1)

    arrays = _weights(site, arrange) | _bias(site, site.output_shape[1])
    kind = "conv_transpose" if transposed else "conv"
    site.emit(kind, arrays=arrays, groups=groups, **windows.attributes(*geometry))


def _gemm(site: NodeSite) -> None:
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    flipped = site.attribute("transB", 0)
    if not site.is_constant(1):
        require(alpha == 1 and not site.op.input_at(2), "it scales or offsets a product of two activations")
        site.emit("matmul", [_matrix(site, 0, site.attribute("transA", 0)), _matrix(site, 1, flipped)])
        return
    arrays = _weights(site, lambda each: each if flipped else each.T, alpha)
    arrays |= _bias(site, site.output_shape[1], beta)
    site.emit("dense", [_matrix(site, 0, site.attribute("transA", 0))], arrays=arrays)


def _matrix(site: NodeSite, index: int, transposed: bool) -> str:
    name = site.op.input_at(index)
    if not transposed:
        return name
    require(not site.is_constant(index), "it transposes a constant first operand")
    flipped = site.builder.temporary(name, site.shape(index)[::-1])
    emit_transpose(site, name, site.shape(index), (1, 0), flipped)
    return flipped


def _matmul(site: NodeSite) -> None:
    right = site.shape(1)
    require(len(right) > 1, "its second operand is a vector")
    if site.is_constant(1) and all(size == 1 for size in right[:-2]):
        site.emit("dense", arrays=_weights(site, lambda each: each.reshape(right[-2:]).T))
    else:
        require(len(site.shape()) > 1, "its first operand is a vector")
        site.emit("matmul", site.op.proto.input)


def _weights(site: NodeSite, arrange: Callable[[Array], Array], factor: float = 1.0) -> dict[str, Array]:
    """`arrange` puts the output channels first."""
    require(site.is_constant(1) and not site.is_constant(0), "its weights are computed at run time")
    coded = site.builder.coded(site.op.input_at(1))
    if coded is None:
        # Quantising such weights again, with one scale for a channel, would move the result by several steps.
        require(
            not (_is_dequantized(site, 0) and _is_dequantized(site, 1)),
            "its weights have a scale for each block, or are small floats, and no integer kernel takes those",
        )
        return {"weights": np.ascontiguousarray(arrange(site.constant(1)) * factor, np.float32)}
    steps, scales = arrange(coded.steps), arrange(coded.scale) * factor
    scales = scales.reshape(len(steps), -1)
    require((scales == scales[:, :1]).all(), "its weights' scales do not run along the output channels")
    require((scales > 0).all(), "a scale of its weights is not positive")
    fitting = [each for each in (np.int8, np.int16) if (steps.astype(each) == steps).all()]
    require(fitting, "its weights need more than 16 bits")
    scale = scales[:, 0] if (scales != scales[0, 0]).any() else scales[0, :1]
    return {"weights": np.ascontiguousarray(steps, fitting[0]), "weight_scale": scale.copy()}


def _is_dequantized(site: NodeSite, index: int) -> bool:
    producer = site.builder.file.producers.get(site.op.input_at(index))
    return producer is not None and producer.type in codes.DEQUANTIZE


def _bias(site: NodeSite, channels: int, factor: float = 1.0) -> dict[str, Array]:
    if not site.op.input_at(2):
        return {}
    values, coded = site.constant(2), site.builder.coded(site.op.input_at(2))
    require(values.size == 1 or values.shape[-1] == values.size, "its bias differs between rows")

    def spread(each: Array) -> Array:
        return np.broadcast_to(each.ravel(), channels).copy()

    if coded is None:
        return {"bias": spread(values * factor).astype(np.float32)}
    return {"bias": spread(coded.steps), "bias_scale": spread(coded.scale * factor)}


MAPPINGS: dict[str, Callable[[NodeSite], None]] = {
    "Conv": _conv,
    "ConvTranspose": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
