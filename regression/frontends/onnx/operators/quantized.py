"""The operators of already quantised files, as float operators between tensors with the file's parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import helper

from regression.core.result import Array, Quantization
from regression.frontends.description import NoKernelError
from regression.frontends.onnx import codes
from regression.frontends.onnx.builder import Coded, NodeSite, require
from regression.frontends.onnx.codes import INTEGER_PRODUCTS, MICROSOFT
from regression.frontends.onnx.nodes import Op
from regression.frontends.onnx.operators import elementwise, linear, movement, reductions
from regression.frontends.onnx.operators.elementwise import emit_affine

FLOAT_MAPPINGS = elementwise.MAPPINGS | linear.MAPPINGS | movement.MAPPINGS | reductions.MAPPINGS

_NOT_CODES = "its scales are computed, run along an axis, or are not for 8- or 16-bit integers"
_FLOAT_FORMS = {name: form for name, (form, _, _) in codes.QUANTIZED_FORMS.items() if form}
# The axis of the weights that per-channel parameters run along. Gemm's depends on transB.
_CHANNEL_AXES = {"Conv": 0, "MatMul": -1}


def _map_as(float_type: str, site: NodeSite, inputs: Sequence[str], output: str) -> None:
    """Map a float operator that has this node's name and attributes."""
    proto = helper.make_node(float_type, inputs, [output])
    proto.attribute.extend(site.op.proto.attribute)
    FLOAT_MAPPINGS[float_type](NodeSite(site.builder, Op(site.op.name, proto), site.file_op))


def _parameters(site: NodeSite, name: str) -> Quantization:
    found = site.builder.parameters.get(name)
    if found is None:
        raise NoKernelError(_NOT_CODES)
    return found


def _quantize(site: NodeSite) -> None:
    _parameters(site, site.op.outputs[0])
    require(site.builder.traced.dtype(site.op.input_at(0)).kind == "f", "it quantises whole numbers")
    site.emit("requantize")


def _dequantize(site: NodeSite) -> None:
    _real(site, 0, site.constant(1), site.optional(2))
    site.alias()


def _real(site: NodeSite, index: int, scale: Array | None, zero_point: Array | None, axis: int = 0) -> str:
    """A name for the real values of these codes. With no scale, an activation's own serves."""
    name = site.op.input_at(index)
    if site.is_constant(index):
        scale = np.ones(()) if scale is None else scale
        require(scale.ndim < 2 and (zero_point is None or zero_point.ndim < 2), _NOT_CODES)
        return site.builder.add_coded(name, Coded.of(site.constant(index), scale, zero_point, axis))
    own = _parameters(site, name)
    same_scale = scale is None or np.all(scale.astype(np.float32) == own.scale.astype(np.float32))
    same_zero = np.all(own.zero_point == (0 if zero_point is None else zero_point))
    require(same_scale and same_zero, "it reads codes with other parameters than they were written with")
    return name


def _operator(site: NodeSite) -> None:
    """A QOperator node is its float operator, then QuantizeLinear. QGemm may leave its result in float."""
    op, builder, float_type = site.op, site.builder, _FLOAT_FORMS[site.op.type]
    require(not site.attribute("channels_last"), "its channels come last")
    axis = _CHANNEL_AXES.get(float_type, 0 if site.attribute("transB") else 1)
    inputs = [
        _real(site, at, site.constant(at + 1), site.optional(at + 2), axis) for at in codes.layout(op)[0]
    ]
    bias = {"Conv": 8, "Gemm": 6}.get(float_type)
    if bias and op.input_at(bias):
        of_product = site.constant(1).astype(np.float64).ravel() * site.constant(4).ravel()
        scale = of_product * site.attribute("alpha", 1)
        inputs.append(builder.add_coded(op.input_at(bias), Coded.of(site.constant(bias), scale, None, -1)))
    result = op.outputs[0]
    if builder.traced.dtype(result).kind == "f":
        _map_as(float_type, site, inputs, result)
        return
    _parameters(site, result)
    real = builder.temporary(result, site.output_shape)
    _map_as(float_type, site, inputs, real)
    site.emit("requantize", [real])


def _integer_product(site: NodeSite) -> None:
    """The weights count with scale 1 until the Cast and Mul that follow are folded in."""
    float_type = INTEGER_PRODUCTS[site.op.type]
    _parameters(site, site.op.outputs[0])
    inputs = [_real(site, at, None, site.optional(at + 2), _CHANNEL_AXES[float_type]) for at in (0, 1)]
    _map_as(float_type, site, inputs, site.op.outputs[0])


def require_same_codes(site: NodeSite, results: Sequence[str]) -> None:
    found = {site.builder.parameters.get(name) for name in (*codes.moved(site.op), *results)}
    require(len(found) == 1 and None not in found, "it works on integers or booleans")


def map_on_codes(site: NodeSite) -> None:
    """The arithmetic that follows ConvInteger and MatMulInteger: an integer bias, and the Cast to float."""
    builder, source, result = site.builder, site.op.input_at(0), site.op.outputs[0]
    own = builder.parameters.get(source)
    if own and site.op.type == "Cast" and builder.traced.dtype(result).kind == "f":
        emit_affine(site, source, 1 / own.scale, own.zero_point)
    elif own and site.op.type == "Add" and own.dtype == np.int32 and site.shape() == site.output_shape:
        emit_affine(site, source, 1.0, site.constant(1) * own.scale)
    else:
        raise NoKernelError("it works on integers or booleans")


def map_dynamic(site: NodeSite) -> bool:
    """Take the Mul that ends DynamicQuantizeLinear, an integer product and a Cast as the product itself.

    A device cannot choose a scale for each sample, so the input is calibrated. The weights stay the file's.
    """
    found = _dynamic_product(site) if site.op.type == "Mul" else None
    if found is None:
        return False
    product, source, scale = found
    inner = NodeSite(site.builder, Op(site.op.name, product.proto), product.type)
    float_type = INTEGER_PRODUCTS[product.type]
    weights = _real(inner, 1, scale.ravel(), inner.optional(3), _CHANNEL_AXES[float_type])
    _map_as(float_type, inner, [source, weights], site.op.outputs[0])
    site.builder.approximate.add(site.op.name)
    return True


def _dynamic_product(site: NodeSite) -> tuple[Op, str, Array] | None:
    """The integer product, its float input and its weights' scale."""
    builder, producers = site.builder, site.builder.file.producers
    sources = {producers[name].type: producers[name] for name in site.op.inputs if name in producers}
    product = producers.get(sources["Cast"].input_at(0)) if sources.keys() == {"Cast", "Mul"} else None
    if (
        product is None
        or product.type not in INTEGER_PRODUCTS
        or builder.constant(product.input_at(1)) is None
    ):
        return None
    dynamic = producers.get(product.input_at(0))
    if dynamic is None or dynamic.type != "DynamicQuantizeLinear":
        return None
    others = [name for name in sources["Mul"].inputs if name != dynamic.proto.output[1]]
    scale = builder.constant(others[0]) if len(others) == 1 else None
    return None if scale is None else (product, dynamic.input_at(0), scale)


def _dynamic_matmul(site: NodeSite) -> None:
    require(site.is_constant(1), "its weights are computed at run time")
    result = site.op.outputs[0]
    product = site.builder.temporary(result, site.output_shape)
    weights = _real(site, 1, site.constant(2), site.optional(3), -1)
    _map_as("MatMul", site, [site.op.input_at(0), weights], product)
    emit_affine(site, product, 1.0, site.optional(4, 0.0))
    site.builder.approximate.add(site.op.name)


MAPPINGS: dict[str, Callable[[NodeSite], None]] = {
    **dict.fromkeys(codes.QUANTIZE, _quantize),
    **dict.fromkeys(codes.DEQUANTIZE, _dequantize),
    **dict.fromkeys(_FLOAT_FORMS, _operator),
    **dict.fromkeys(INTEGER_PRODUCTS, _integer_product),
    f"{MICROSOFT}DynamicQuantizeMatMul": _dynamic_matmul,
}
