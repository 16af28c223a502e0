"""A small network, and a device for it whose faults share no code with the replay that names them."""

import numpy as np

import regression
from regression.compare import Rule, Values, compare
from regression.core.trace import Trace
from regression.diagnose import pipeline
from regression.diagnose.evidence import Mismatch
from regression.graph import numerics, ops, store
from tests.support import graphs

PADDED = {"pads": [1, 1, 1, 1], "channels_last": False}
CONV, DEPTHWISE, POOL, CONCAT, FLAT, DENSE, HEAD = (
    "conv1",
    "conv2",
    "average_pool3",
    "concat4",
    "reshape5",
    "dense6",
    "dense7",
)


def save_network(folder, count=8):
    """The file of an integer graph with two outputs of one shape, and its samples."""
    b = graphs.Builder()
    first = b.conv(b.input(1, 4, 8, 8), 8, **PADDED, clamp=graphs.RELU)
    branches = b.conv(first, 8, groups=8, **PADDED), b.pool("average_pool", first, (3, 3), **PADDED)
    flat = b.reshape(b.concat(1, *branches), 1, -1)
    b.dense(flat, 12)
    b.dense(flat, 12)
    store.save(graphs.lowered(b.graph())[0], folder / "network.npz")
    return folder / "network.npz", graphs.samples(b.graph(), count, seed=2)


def _rescaled(sums, multiplier, shift, rule):
    """In Python's own integers, straight from docs/arithmetic.md."""
    product, bits = sums.astype(object) * multiplier.astype(object), 31 - shift.astype(object)
    unit = 2**bits
    if rule == "double":
        second = 2 ** np.maximum(-shift, 0).astype(object)
        high = (2 * product + unit // second) // (2 * (unit // second))
        return np.where(high < 0, -1, 1) * ((2 * abs(high) + second) // (2 * second))
    if rule == "float32":
        return np.rint(sums.astype("f4") * (multiplier * 2.0 ** (shift - 31)).astype("f4")).astype(int)
    if rule == "roundf":
        real = (sums.astype("f4") * (multiplier * 2.0 ** (shift - 31)).astype("f4")).astype(float)
        return np.sign(real) * np.floor(abs(real) + 0.5)
    nearest = (2 * product + unit) // (2 * unit)
    return {
        "truncate": product // unit,
        "toward_zero": np.where(product < 0, -1, 1) * (abs(product) // unit),
        "single_up": nearest,
        "single_even": nearest - ((2 * product % (2 * unit) == unit) & (nearest % 2 == 1)),
    }[rule]


def _patches(x, fill):
    """`[samples, 1, channels, rows, columns, 9]` for a padded 3 by 3 window."""
    padded = np.pad(x, [(0, 0)] * 3 + [(1, 1)] * 2, constant_values=fill)
    rows, columns = x.shape[-2:]
    return np.stack([padded[..., i : i + rows, j : j + columns] for i in range(3) for j in range(3)], -1)


def _products(node, x, zero, fault):
    """Operands and weights, broadcast to `[*output, terms]`."""
    weights = node.arrays["weights"].astype(np.int64)
    if node.op == "dense":
        return x[..., None, :], weights
    patches = _patches(x, 0 if fault == "zero padding" else zero)
    if node.attrs["groups"] == 1:
        patches = np.moveaxis(patches, 2, -1).reshape(len(x), 1, 1, *x.shape[-2:], -1)
    return patches, weights.reshape(len(weights), 1, 1, -1)


def _layer(node, x, zero, fault):
    operands, weights = _products(node, x, zero, fault)
    if fault == "one weight":
        weights = weights.copy()
        weights[3, ..., 4] += 64
    sums = ((operands - zero) * weights).sum(-1)
    if fault == "pairs":
        terms = (operands + 128) * weights
        pairs = terms[..., ::2] + terms[..., 1::2]
        sums += (pairs.clip(-32768, 32767) - pairs).sum(-1)
    if fault == "raw wrap":
        raw = (operands * weights).sum(-1)
        sums += raw.astype(np.int16) - raw
    if fault != "no bias":
        sums = sums + node.arrays["bias"].reshape(weights.shape[:-1]) * (2 if fault == "bias twice" else 1)
    return {"wrap": sums.astype(np.int16), "saturate": sums.clip(-32768, 32767)}.get(fault, sums)


def kernel(node, graph, operands, fault):
    fault, _, rounding = fault.partition(" and ")
    zeros = [int(graph.tensors[name].quantization.zero_point) for name in (*node.inputs, *node.outputs)]
    x, multiplier, shift = operands[0].astype(np.int64), node.arrays["multiplier"], node.arrays["shift"]
    if node.op == "concat":
        assert fault == "copy"
        return np.concatenate(operands, axis=2)
    if node.op == "average_pool":
        sums = _patches(x - zeros[0], 0).sum(-1)
        if fault == "divisor":
            multiplier, shift = multiplier[4, 4, ...], shift[4, 4, ...]
        if fault == "exact division":
            cells = _patches(np.ones_like(x), 0).sum(-1)
            return ((2 * sums + cells * (rounding == "single_up")) // (2 * cells) + zeros[0]).astype(np.int8)
    else:
        sums = _layer(node, x, zeros[0], fault)
    if fault in ("first scale", "scales by column"):
        shape = slice(0, 1) if fault == "first scale" else slice(None)
        multiplier, shift = multiplier.ravel()[shape], shift.ravel()[shape]
    if fault == "coarse multiplier":
        multiplier = multiplier >> 24 << 24
    rule = rounding or (fault if fault in (*numerics.ROUNDINGS, "roundf") else node.attrs["rounding"])
    multiplier, shift = np.broadcast_to(multiplier, sums.shape), np.broadcast_to(shift, sums.shape)
    codes = _rescaled(sums, multiplier, shift + (fault == "shift"), rule).astype(np.int64) + zeros[-1]
    return (codes if fault == "no clamp" else codes.clip(*node.attrs["clamp"])).astype(np.int8)


class Device:
    """Stands in for `hardware`. `faults` maps a node to a fault's name, or to a function of its right result.

    `shows` lists the inner tensors that it can dump (default: all). `edit` changes its tensors after the run.
    """

    def __init__(self, faults=(), *, shows=None, edit=None, floats=False, stage="hardware"):
        self.faults, self.shows, self.edit, self.floats, self.stage = dict(faults), shows, edit, floats, stage

    def pytest_regression_infer(self, stage, model, inputs, dump_level):
        if stage != self.stage:
            return None
        graph, values = model.graph, model.quantize_inputs(inputs)
        for node in graph.nodes:
            operands, fault = [values[name] for name in node.inputs], self.faults.get(node.name)
            if isinstance(fault, str):
                result = kernel(node, graph, operands, fault)
            else:
                result = np.ascontiguousarray(ops.run_integer(node, graph, operands)[0])
                result = np.asarray(fault(result.copy()), np.int8).reshape(result.shape) if fault else result
            values[node.outputs[0]] = result
        if self.edit:
            self.edit(values)
        shown = (*(values if self.shows is None else self.shows),) if dump_level == 2 else ()
        values = {name: each for name, each in values.items() if name in (*shown, *graph.outputs)}
        if self.floats:
            scales = model.build.quantization
            return regression.Result(
                floats={name: scales[name].dequantize(each) for name, each in values.items()}
            )
        return regression.Result(fixed=values)


def explain(model, inputs, reference="fixed", stage="hardware", **options):
    """As the verdict does: outputs on all samples, then every layer on the first two."""
    for dump_level, count in ((0, None), (2, 2)):
        samples = {name: each[:count] for name, each in inputs.items()}
        expected, actual = (model.run(each, samples, dump_level) for each in (reference, stage))
        names = [name for name in expected.floats if name in actual.floats]
        found = [compare(Values.of(expected, name), Values.of(actual, name), Rule()) for name in names]
        if failing := [each.first_sample for each in found if not each.passed]:
            traces = Trace(samples, expected), Trace(samples, actual)
            return pipeline.explain(
                model, Mismatch(reference, stage, *traces, min(failing), inputs), **options
            )
    raise AssertionError("the fault changes no tensor")
