"""For each TFLite operator with a device kernel, small files that use it.

The sweep's recipes make them. Only forms that a sweep never makes are built here.
"""

from functools import partial

import numpy as np

from tests.support.tflite_generated import generated

SAME, RELU = 0, 1
IMAGE, BLOCK, ROWS = (2, 9, 8, 4), (1, 4, 6, 8), (2, 150)


def conv(b, multiplier=0, **choices):
    kind = "DEPTHWISE_CONV_2D" if multiplier else "CONV_2D"
    sizes = {"depth_multiplier": multiplier} if multiplier else {"output_channels": 6}
    return generated(kind, IMAGE, **{"kernel": (3, 3), "padding": "SAME"} | sizes | choices)(b)


def transpose_conv(kernel, stride, padding):
    sizes = {"kernel": (kernel, kernel), "stride": (stride, stride), "output_channels": 4}
    return generated("TRANSPOSE_CONV", (1, 4, 5, 3), padding=padding, **sizes)


def transpose_conv_odd(b):
    x = b.input(1, 4, 5, 3)
    weights, bias = b.weights(x, (4, 4, 4, 3))
    inputs, y = [b.integers([1, 7, 9, 4]), weights, x, bias], b.output(1, 7, 9, 4, span=5)
    options = {"strideH": 2, "strideW": 2, "padding": SAME, "fusedActivationFunction": RELU}
    b.operator("TRANSPOSE_CONV", inputs, y, "TransposeConv", **options)


def dense(b, x=None, shape=(12, 20), per_channel=False, bias=True, activation=0):
    x = b.input(3, 2, 20) if x is None else x
    rows = np.prod(b.current.tensors[x].shape) // shape[1]
    weights, stored_bias = b.weights(x, shape, per_channel=per_channel)
    inputs, y = [x, weights, stored_bias if bias else -1], b.output(rows, shape[0])
    return b.operator("FULLY_CONNECTED", inputs, y, "FullyConnected", fusedActivationFunction=activation)


def matmul_broadcast(b):
    inputs = [b.input(2, 4, 9), b.input(1, 9, 5)]
    b.operator("BATCH_MATMUL", inputs, b.output(2, 4, 5, span=60), "BatchMatMul")


def pool(kind, **choices):
    return generated(f"{kind}_POOL_2D", (2, 9, 8, 3), **choices)


def binary(kind, **choices):
    """The second operand comes first, since that is the one which kernels broadcast least readily."""
    return generated(kind, (1, 6, 7, 8), operands_swapped=True, **choices)


def subtract_across(b, second, constant=False):
    inputs = [b.constant(*second) if constant else b.input(*second, span=3), b.input(1, 6, 7, 8)]
    b.operator("SUB", inputs, b.output(1, 6, 7, 8, span=12), "Sub")


def unary(b, kind):
    b.operator(kind, [b.input(*ROWS, span=14)], b.output(*ROWS))


def reduce(b, kind, axes, same=False):
    x, shape = b.input(2, 7, 5, 6), np.delete((2, 7, 5, 6), axes)
    b.operator(kind, [x, b.integers(axes)], b.output(*shape, span=3, like=x if same else None), "Reducer")


def move(b, kind, operands, shape, options=None, source=BLOCK, **fields):
    x = b.input(*source)
    b.operator(kind, [x, *map(b.integers, operands)], b.output(*shape, like=x), options, **fields)


def resize(b, kind, plane, **fields):
    move(b, f"RESIZE_{kind}", [plane], (1, *plane, 8), f"Resize{kind.title().replace('_', '')}", **fields)


def space_to_batch(b):
    paddings = [[0, 0], [0, 0]] if b.dtype == np.int8 else [[1, 1], [0, 2]]
    plane = np.add(np.sum(paddings, axis=1), (4, 6)) // 2
    move(b, "SPACE_TO_BATCH_ND", [[2, 2], paddings], (4, *plane, 8))


def of_positive(b, kind):
    """A function of an input that is never negative."""
    x = b.input(2, 150, parameters=(0.05, -128))
    if b.dtype.kind == "f":
        x = b.operator("SQUARE", [x], b.output(2, 150))
    b.operator(kind, [x], b.output(2, 150))


def join(b, kind, shape, **options):
    x = b.input(2, 3, 4)
    others = [
        b.input(2, 3, 4, parameters=b.of(x)),
        *(b.tensor((2, 3, 4), b.of(x), data=b.noise((2, 3, 4))) for _ in "ab"),
    ]
    b.operator(kind, [*others, x], b.output(*shape, like=x), kind.title(), **options)


def convert(b, dtype):
    b.operator("QUANTIZE", [b.input(2, 150)], b.output(2, 150, dtype=dtype), "Quantize")


EIGHT, ALL = ("int8", "uint8", "float32"), ("int8", "uint8", "int16", "float32")
SIGNED, PLAIN = ("int8", "int16", "float32"), ("int8", "float32")

FILES = {
    "conv": (ALL, partial(conv, activation="RELU6")),
    "conv_strided": (ALL, partial(conv, kernel=(2, 3), stride=(2, 3))),
    "conv_dilated": (ALL, partial(conv, padding="VALID", dilation=(2, 2), activation="RELU_N1_TO_1")),
    "conv_grouped": (EIGHT, partial(conv, groups=2, weight_scales="one")),
    "conv_short_bias": (["int16"], partial(conv, sum_type="int32", bias="small")),
    "depthwise": (ALL, partial(conv, multiplier=1, stride=(2, 2), activation="RELU")),
    "depthwise_multiplier": (ALL, partial(conv, multiplier=3, kernel=(4, 2), dilation=(2, 2))),
    "transpose_conv_same": (ALL, transpose_conv(3, 2, "SAME")),
    "transpose_conv_odd": (ALL, transpose_conv_odd),
    "transpose_conv_valid": (ALL, transpose_conv(3, 3, "VALID")),
    "dense": (ALL, lambda b: dense(b, activation=RELU)),
    "dense_per_channel": (SIGNED, lambda b: dense(b, per_channel=True)),
    "dense_no_bias": (ALL, lambda b: dense(b, bias=False)),
    "matmul": (PLAIN, matmul_broadcast),
    "matmul_symmetric": (PLAIN, generated("BATCH_MATMUL", (2, 9, 4), columns=50, second_zero_point=0)),
    "matmul_adjoint": (
        PLAIN,
        generated("BATCH_MATMUL", (2, 9, 4), columns=5, first_transposed=True, second_transposed=True),
    ),
    "average_pool": (ALL, pool("AVERAGE", kernel=(3, 4), stride=(2, 1), padding="SAME")),
    "average_pool_global": (ALL, pool("AVERAGE", whole_plane=True, stride=(9, 8), activation="RELU")),
    "max_pool": (ALL, pool("MAX", kernel=(3, 3), stride=(2, 2), padding="SAME", activation="RELU6")),
    "add": (ALL, binary("ADD", activation="RELU")),
    "add_constant": (ALL, binary("ADD", broadcast="by channel", second_operand="constant")),
    "sub": (ALL, lambda b: subtract_across(b, (1, 6, 1, 8))),
    "sub_from_constant": (ALL, lambda b: subtract_across(b, (7, 1), constant=True)),
    "mul": (ALL, binary("MUL", broadcast="by channel", activation="RELU6")),
    "mul_constant": (ALL, binary("MUL", broadcast="scalar", second_operand="constant")),
    "maximum": (ALL, generated("MAXIMUM", (3, 20), broadcast="by channel")),
    "minimum": (ALL, generated("MINIMUM", (3, 20), broadcast="by channel")),
    "prelu": (EIGHT, generated("PRELU", (1, 6, 7, 8))),
    "leaky_relu": (ALL, generated("LEAKY_RELU", ROWS, 14)),
    "relu": (ALL, generated("RELU", ROWS, 14)),
    "relu6": (ALL, generated("RELU6", ROWS, 14)),
    "relu6_rescaled": (EIGHT, lambda b: unary(b, "RELU6")),
    "hard_swish": (EIGHT, generated("HARD_SWISH", ROWS, 14)),
    "elu": (PLAIN, generated("ELU", ROWS, 14)),
    "abs": (PLAIN, generated("ABS", ROWS, 14)),
    "logistic": (EIGHT, generated("LOGISTIC", ROWS, 12)),
    "logistic_wide": (EIGHT, generated("LOGISTIC", ROWS, 90)),
    "tanh": (EIGHT, generated("TANH", ROWS, 6)),
    "tanh_wide": (EIGHT, generated("TANH", ROWS, 50)),
    "softmax": (EIGHT, generated("SOFTMAX", (30, 10), 12)),
    "softmax_sharp": (EIGHT, generated("SOFTMAX", (30, 10), 60, beta=1.7)),
    "mean": (ALL, generated("MEAN", (2, 7, 5, 6), rescaled=True)),
    "mean_dropping": (ALL, lambda b: reduce(b, "MEAN", [2, 1])),
    "mean_same_scale": (ALL, lambda b: reduce(b, "MEAN", [-1], same=True)),
    "sum": (ALL, generated("SUM", (2, 7, 5, 6), axes=(1,), axes_dropped=True, rescaled=True)),
    "reduce_max": (EIGHT, generated("REDUCE_MAX", (2, 7, 5, 6), axes=(1, 3), axes_dropped=True)),
    "reduce_min": (EIGHT, generated("REDUCE_MIN", (2, 7, 5, 6), axes=(0,), axes_dropped=True)),
    "quantize": (["int8", "uint8", "int16"], lambda b: convert(b, "int8")),
    "quantize_unsigned": (["int8", "uint8"], lambda b: convert(b, "uint8")),
    "quantize_wide": (["int8", "int16"], lambda b: convert(b, "int16")),
    "bilinear": (PLAIN, lambda b: resize(b, "BILINEAR", (9, 7))),
    "bilinear_corners": (PLAIN, lambda b: resize(b, "BILINEAR", (11, 4), alignCorners=True)),
    "bilinear_centres": (
        PLAIN,
        lambda b: resize(b, "BILINEAR", (8, 17), halfPixelCenters=True),
    ),
    "nearest": (ALL, lambda b: resize(b, "NEAREST_NEIGHBOR", (8, 12))),
    "nearest_uneven": (ALL, lambda b: resize(b, "NEAREST_NEIGHBOR", (7, 5), alignCorners=True)),
    "reshape": (ALL, lambda b: move(b, "RESHAPE", [[-1, 8]], (24, 8))),
    "squeeze": (ALL, generated("SQUEEZE", BLOCK)),
    "expand_dims": (ALL, generated("EXPAND_DIMS", (3, 5))),
    "transpose": (ALL, generated("TRANSPOSE", BLOCK, order=(0, 3, 1, 2))),
    "slice": (ALL, lambda b: move(b, "SLICE", [[0, 1, 2, 0], [1, 2, -1, 5]], (1, 2, 4, 5))),
    "strided_slice": (
        ALL,
        lambda b: move(
            b,
            "STRIDED_SLICE",
            [[0, 2, 5, 1], [1, 3, 0, 8], [1, 1, -2, 3]],
            (1, 3, 3),
            "StridedSlice",
            shrinkAxisMask=2,
        ),
    ),
    "pad": (ALL, lambda b: move(b, "PAD", [[[0, 0], [1, 2], [0, 1], [3, 0]]], (1, 7, 7, 11))),
    "pad_with_value": (ALL, generated("PADV2", (1, 3, 3, 2), before=2)),
    "mirror_pad": (EIGHT, generated("MIRROR_PAD", BLOCK, before=2)),
    "gather": (EIGHT, lambda b: move(b, "GATHER", [[[3, 0], [5, 5]]], (1, 4, 2, 2, 8), "Gather", axis=2)),
    "depth_to_space": (EIGHT, generated("DEPTH_TO_SPACE", BLOCK)),
    "space_to_depth": (EIGHT, generated("SPACE_TO_DEPTH", BLOCK)),
    "space_to_batch": (EIGHT, space_to_batch),
    "batch_to_space": (
        EIGHT,
        lambda b: move(b, "BATCH_TO_SPACE_ND", [[2, 2], [[1, 0], [0, 1]]], (1, 5, 3, 2), source=(4, 3, 2, 2)),
    ),
    "broadcast": (ALL, lambda b: move(b, "BROADCAST_TO", [[2, 3, 4]], (2, 3, 4), source=(3, 1))),
    "split": (ALL, generated("SPLIT", (2, 4, 6))),
    "split_sizes": (ALL, generated("SPLIT_V", (2, 4, 6), axis=1)),
    "unpack": (ALL, generated("UNPACK", (2, 4, 6), axis=1)),
    "concatenation": (ALL, lambda b: join(b, "CONCATENATION", (2, 12, 4), axis=-2)),
    "pack": (ALL, lambda b: join(b, "PACK", (2, 3, 4, 4), axis=2, valuesCount=4)),
    "reverse": (PLAIN, generated("REVERSE_V2", BLOCK, axis=2)),
    "gather_nd": (PLAIN, generated("GATHER_ND", BLOCK, indices=3)),
    "tile": (EIGHT, lambda b: move(b, "TILE", [[2, 3]], (6, 15), source=(3, 5))),
    "gelu": (EIGHT, generated("GELU", ROWS, 14, approximate=True)),
    "exp": (PLAIN, generated("EXP", ROWS, 14)),
    "relu_0_to_1": (EIGHT, generated("RELU_0_TO_1", ROWS, 14)),
    "relu_n1_to_1": (EIGHT, generated("RELU_N1_TO_1", ROWS, 14)),
    "rsqrt": (PLAIN, lambda b: of_positive(b, "RSQRT")),
    "log": (PLAIN, lambda b: of_positive(b, "LOG")),
    "sqrt": (["float32"], lambda b: of_positive(b, "SQRT")),
    **{kind.lower(): (["float32"], partial(unary, kind=kind)) for kind in ("COS", "NEG", "SIN", "SQUARE")},
}
"""The types that each file is built in, and what builds it."""

LITERT_ONLY = ("exp", "gelu", "log", "relu_0_to_1", "relu_n1_to_1", "tile")
"""Files whose int8 kernel TFLite Micro lacks."""
