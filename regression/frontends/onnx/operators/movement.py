"""Operators that move values: layouts, slices, gathers, padding and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from regression.core.result import Array
from regression.frontends.onnx.builder import NodeSite, require
from regression.frontends.onnx.codes import RESHAPES
from regression.frontends.onnx.host import evaluate


def _steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _strided(
    site: NodeSite, source: str, view: Sequence[int], steps: Sequence[int], offset: int = 0, output: str = ""
) -> None:
    """A view that reads every element in order is only a reshape."""
    kept = [(size, step) for size, step in zip(view, steps, strict=True) if size != 1] or [(1, 1)]
    view, steps = [size for size, _ in kept], [step for _, step in kept]
    if steps == _steps(view) and math.prod(view) == math.prod(site.builder.shape(source)):
        site.emit("reshape", [source], output)
    else:
        site.emit("strided", [source], output, offset=offset, view=view, steps=steps)


def emit_transpose(
    site: NodeSite, source: str, shape: Sequence[int], order: Sequence[int], output: str = ""
) -> None:
    steps = _steps(shape)
    _strided(site, source, [shape[axis] for axis in order], [steps[axis] for axis in order], output=output)


def _transpose(site: NodeSite) -> None:
    shape = site.shape()
    emit_transpose(site, site.op.input_at(0), shape, site.attribute("perm") or range(len(shape))[::-1])


def _depth_to_space(site: NodeSite) -> None:
    (n, c, h, w), b = site.shape(), site.attribute("blocksize")
    if site.attribute("mode", "DCR") == "DCR":
        emit_transpose(site, site.op.input_at(0), (n, b, b, c // b**2, h, w), (0, 3, 4, 1, 5, 2))
    else:
        emit_transpose(site, site.op.input_at(0), (n, c // b**2, b, b, h, w), (0, 1, 4, 2, 5, 3))


def _space_to_depth(site: NodeSite) -> None:
    (n, c, h, w), b = site.shape(), site.attribute("blocksize")
    order = (0, 3, 5, 1, 2, 4) if site.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    emit_transpose(site, site.op.input_at(0), (n, c, h // b, b, w // b, b), order)


def _slice(site: NodeSite) -> None:
    shape, starts = site.shape(), site.setting("starts", 1)
    axes, strides = site.setting("axes", 3, range(len(starts))), site.setting("steps", 4, [1] * len(starts))
    steps, offset = _steps(shape), 0
    for axis, start, stride in zip(axes, starts, strides, strict=True):
        first = start + shape[axis] if start < 0 else start
        offset += steps[axis] * min(max(first, 0), shape[axis] - 1)
        steps[axis] *= stride
    _strided(site, site.op.input_at(0), site.output_shape, steps, offset)


def _split(site: NodeSite) -> None:
    traced, axis, steps, offset = site.builder.traced, site.attribute("axis", 0), _steps(site.shape()), 0
    _require_fixed_shape(site)
    require(all(site.op.proto.output), "one of its outputs has no name")
    for name in site.op.outputs:
        if name in traced.activations:
            _strided(site, site.op.input_at(0), traced.shape(name), steps, offset, name)
        offset += traced.shape(name)[axis] * steps[axis]


def _expand(site: NodeSite) -> None:
    _require_fixed_shape(site)
    target = site.output_shape
    shape = (1,) * (len(target) - len(site.shape())) + site.shape()
    steps = [step if size > 1 else 0 for size, step in zip(shape, _steps(shape), strict=True)]
    _strided(site, site.op.input_at(0), target, steps)


def _tile(site: NodeSite) -> None:
    view = [size for pair in zip(site.constant(1).tolist(), site.shape(), strict=True) for size in pair]
    _strided(site, site.op.input_at(0), view, [each for step in _steps(site.shape()) for each in (0, step)])


def _concat(site: NodeSite) -> None:
    parts = [name for name in site.op.proto.input if math.prod(site.builder.shape(name))]
    if len(parts) == 1:
        site.emit("reshape", parts)
    else:
        site.emit("concat", parts, axis=site.attribute("axis") % len(site.output_shape))


def _take(site: NodeSite, indices: Mapping[int, Array], fill: float = 0.0) -> None:
    shape = site.shape()
    arrays = {
        f"index_{axis}": index.astype(np.int32)
        for axis, index in indices.items()
        if not np.array_equal(index, np.arange(shape[axis]))
    }
    require(math.isfinite(fill), "its fill value is not finite")
    if arrays:
        site.emit("take", arrays=arrays, view=list(shape), fill=fill)
    else:
        site.emit("reshape")


def _gather(site: NodeSite) -> None:
    axis = site.attribute("axis", 0) % len(site.shape())
    _take(site, {axis: site.constant(1).ravel() % site.shape()[axis]})


def _pad(site: NodeSite) -> None:
    shape, pads, mode = site.shape(), site.setting("pads", 1), site.attribute("mode", "constant")
    axes = [axis % len(shape) for axis in site.setting("axes", 3, range(len(shape)))]
    indices = {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        kept = np.arange(shape[axis])[max(-before, 0) : shape[axis] - max(-after, 0)]
        require(kept.size, "it crops away a whole axis")
        widths = (max(before, 0), max(after, 0))
        indices[axis] = (
            np.pad(kept, widths, constant_values=-1) if mode == "constant" else np.pad(kept, widths, mode)
        )
    fill = float(np.ravel(site.setting("value", 2, 0.0))[0])
    if codes := site.builder.parameters.get(site.op.input_at(0)):
        fill = float((fill - codes.zero_point) * codes.scale)
    _take(site, indices, fill if mode == "constant" else 0.0)


def _resize(site: NodeSite) -> None:
    mode, shape = site.attribute("mode", "nearest"), site.shape()
    require(mode in ("nearest", "linear"), f"{mode} interpolation has no integer kernel")
    require(not site.attribute("antialias"), "it filters against aliasing")
    require(site.attribute("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    _require_fixed_shape(site)
    positions = {axis: _source_positions(site, axis) for axis in range(len(shape))}
    if mode == "nearest":
        _take(site, positions)
        return
    require(site.op.input_at(0) not in site.builder.parameters, "it interpolates codes with its own rounding")
    moving = [axis for axis, each in positions.items() if not np.array_equal(each, np.arange(shape[axis]))]
    require(len(moving) <= 2 <= len(shape), "it does not interpolate along two axes")
    axes = sorted([*moving, *(axis for axis in reversed(positions) if axis not in moving)][:2])
    arrays: dict[str, Array] = {}
    for n, axis in enumerate(axes):
        low = np.floor(positions[axis]).astype(np.int32)
        high = np.minimum(low + 1, shape[axis] - 1)
        arrays |= {f"low_{n}": low, f"high_{n}": high, f"weight_{n}": positions[axis] - low}
    site.emit("resize_linear", arrays=arrays, axes=axes)


def _source_positions(site: NodeSite, axis: int) -> Array:
    """Where each output position reads from.

    Resizing a ramp shows it, for every coordinate transformation and rounding mode of every opset.
    """
    shape = site.shape()
    ramp = np.arange(shape[axis], dtype=np.float32).reshape([-1] + [1] * (len(shape) - 1 - axis))
    resized = evaluate(site.builder.traced, site.op, np.broadcast_to(ramp, shape))
    line = np.moveaxis(resized, axis, 0).reshape(resized.shape[axis], -1)[:, 0].astype(np.float64)
    # Blending equal values along the other axes leaves rounding errors of a few float32 steps.
    whole = np.abs(line - np.rint(line)) < 4e-7 * shape[axis]
    return np.where(whole, np.rint(line), line)


def _reshape(site: NodeSite) -> None:
    _require_fixed_shape(site)
    site.emit("reshape")


def _require_fixed_shape(site: NodeSite) -> None:
    operands = [name for name in site.op.proto.input[1:] if name]
    require(all(map(site.builder.traced.is_constant, operands)), "its shape is computed at run time")


MAPPINGS: dict[str, Callable[[NodeSite], None]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Transpose": _transpose,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Slice": _slice,
    "Split": _split,
    "Expand": _expand,
    "Tile": _tile,
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
}
