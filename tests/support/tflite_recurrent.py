"""Seeded random files for the operators whose kernels follow TFLite Micro alone."""

import numpy as np

from tests.support.tflite_generated import add, generated
from tests.support.tflite_operators import RELU, dense


def _sizes(b, *limits):
    return [int(b.random.integers(1, each + 1)) for each in limits]


def _shape(b, x):
    return list(b.current.tensors[x].shape)


def _weights(b, shape, span, dtype="int8"):
    step = span * b.random.uniform(0.5, 1.5) / np.iinfo(dtype).max
    return b.tensor(shape, (step, 0), dtype, np.maximum(b.noise(shape, dtype), -np.iinfo(dtype).max))


def _bias(b, count, step, dtype="int32"):
    return b.tensor([count], (step, 0), dtype, np.rint(b.random.normal(0, 0.7, count) / step))


def lstm(b, x=None, units=None, cell_bits=None, **choices):
    x = b.input(*_sizes(b, 4, 7, 21), span=4) if x is None else x
    choices = {"gain": 2, "output_range": "fitted", "units": units or _sizes(b, 19)[0]} | choices
    cell_bits = int(cell_bits or b.random.integers(9, 16))
    return add(b, "UNIDIRECTIONAL_SEQUENCE_LSTM", x, cell_bits=cell_bits, **choices)


def svdf(b, state_type, x=None, state_span=8.0, time_span=0.6):
    x = b.input(*_sizes(b, 3, 33), span=4) if x is None else x
    (batch, width), (units, rank, memory) = _shape(b, x), _sizes(b, 17, 3, 9)
    features = _weights(b, (units * rank, width), 2 / np.sqrt(width))
    times = _weights(b, (units * rank, memory), time_span, state_type)
    state = b.tensor((batch, units * rank * memory), b.parameters(state_span, state_type), state_type)
    b.current.tensors[state].isVariable = True
    inputs = [x, features, times, _bias(b, units, b.of(state)[0] * b.of(times)[0]), state]
    return b.operator("SVDF", inputs, b.output(batch, units), "SVDF", rank=rank, fusedActivationFunction=RELU)


def function(b, kind, parameters, options=None, span=None, step=None, rows=(40, 50), dtype=None, **fields):
    """A function whose output has parameters that TFLite fixes."""
    shape, span = _sizes(b, *rows), span or 2 ** b.random.uniform(0, 6.5)
    x = b.input(*shape, span=span, parameters=step and (step, 0))
    return b.operator(kind, [x], b.output(*shape, parameters=parameters, dtype=dtype), options, **fields)


def rsqrt(b):
    x = b.input(2, 900)
    positive = b.operator("ABS", [x], b.output(2, 900, span=b.random.choice([8, 8, 800])))
    b.operator("RSQRT", [positive], b.output(2, 900, span=4))


def broadcasting(b, kind, options, span, **fields):
    shapes = [(2, 9, 30), [(2, 9, 30), (2, 9, 1), (30,)][b.random.integers(3)]]
    inputs = [b.input(*each, span=b.random.uniform(2, 9)) for each in shapes[:: b.random.choice([1, -1])]]
    b.operator(kind, inputs, b.output(2, 9, 30, span=span), options, **fields)


def arg_extreme(b, kind, x=None, axis=None):
    x, axis = (b.input(3, 70, 5), b.random.integers(-3, 3)) if x is None else (x, axis)
    y = b.tensor(np.delete(_shape(b, x), axis), dtype="int32")
    return b.operator(kind, [x, b.integers(axis)], y, kind.title().replace("_", ""), outputType=2)


def _indices(b, rows, *shape):
    """Computed, so that any sample keeps them below `rows`."""
    return arg_extreme(b, "ARG_MAX", b.input(*shape, rows), -1)


def embedding(b):
    table = b.constant(11, 6)
    return b.operator("EMBEDDING_LOOKUP", [_indices(b, 11, 5), table], b.output(5, 6, like=table))


def gather(b):
    x = b.input(2, 7, 3)
    b.operator("GATHER", [x, _indices(b, 7, 2, 4)], b.output(2, 2, 4, 3, like=x), "Gather", axis=1)


def widen(b):
    b.operator("QUANTIZE", [b.input(2, 150)], b.output(2, 150, parameters=(2.0**-16, 0), dtype="int32"))


def prelu(b):
    slopes = b.tensor([8], b.parameters(2, "int8"), "int8", b.noise([8], "int8"))
    b.operator("PRELU", [b.input(1, 6, 7, 8), slopes], b.output(1, 6, 7, 8))


def encoder(b):
    """Tokens through an embedding, a layer norm as converters write it, and one head of attention."""

    def step(kind, inputs, *shape, options=None, **fields):
        return b.operator(kind, inputs, b.output(*shape, **fields), options)

    def mean(x, **fields):
        return b.operator("MEAN", [x, b.integers([1])], b.output(5, 1, **fields), "Reducer", keepDims=True)

    table, tokens = b.constant(300, 16), b.tensor([5], dtype="int32", name="tokens")
    b.main.inputs.append(tokens)
    x = step("GATHER", [table, tokens], 5, 16, options="Gather", like=table)
    centre = mean(x, span=4)
    squares = step("SQUARED_DIFFERENCE", [x, centre], 5, 16, parameters=(0.2, -128))
    spread = step("RSQRT", [mean(squares, parameters=(0.08, -128))], 5, 1, parameters=(0.005, -128))
    x = step("MUL", [step("SUB", [x, centre], 5, 16, options="Sub", span=16), spread], 5, 16, options="Mul")
    query, key = (dense(b, x, (8, 16)) for _ in range(2))
    scores = b.operator("BATCH_MATMUL", [query, key], b.output(5, 5, span=20), "BatchMatMul", adjY=True)
    shares = b.operator("SOFTMAX", [scores], b.output(5, 5, parameters=(1 / 256, -128)), "Softmax", beta=1.0)
    x = step("BATCH_MATMUL", [shares, x], 5, 16, options="BatchMatMul")
    x = step("L2_NORMALIZATION", [x], 5, 16, options="L2Norm", parameters=(1 / 128, 0))
    x = step("LOG_SOFTMAX", [x], 5, 16, parameters=(1 / 16, 127))
    b.main.outputs = [x, arg_extreme(b, "ARG_MAX", x, 1)]


def keyword_spotter(b):
    """Layers of both kinds, with others between them."""
    x = dense(b, lstm(b, lstm(b, b.input(1, 3, 8, span=4), units=6), units=5, cell_clip=10.0), (7, 15))
    x = svdf(b, "int16", x, state_span=60)
    return dense(b, x, (4, _shape(b, x)[1]))


Q15 = (2.0**-15, 0)
BOTH, EIGHT, SIXTEEN = ("int8", "int16"), ("int8",), ("int16",)

FILES = {
    "lstm": (BOTH, lstm),
    "lstm_time_major": (BOTH, lambda b: lstm(b, time_major=True, cell_clip=10.0)),
    "lstm_clipped": (BOTH, lambda b: lstm(b, cell_clip=0.6, gain=5)),
    "lstm_saturating": (BOTH, lambda b: lstm(b, gain=25, cell_bits=14)),
    "svdf": (EIGHT, lambda b: svdf(b, "int16", state_span=60)),
    "svdf_overflowing": (EIGHT, lambda b: svdf(b, "int16", state_span=2, time_span=2)),
    "svdf_narrow_state": (EIGHT, lambda b: svdf(b, "int8")),
    "logistic_16": (SIXTEEN, lambda b: function(b, "LOGISTIC", Q15)),
    "logistic_q12": (SIXTEEN, lambda b: function(b, "LOGISTIC", Q15, step=2.0 ** -b.random.integers(11, 13))),
    "tanh_16": (SIXTEEN, lambda b: function(b, "TANH", Q15)),
    "tanh_q12": (SIXTEEN, lambda b: function(b, "TANH", Q15, step=2.0 ** -b.random.integers(11, 14))),
    "softmax_16": (SIXTEEN, lambda b: function(b, "SOFTMAX", Q15, "Softmax", beta=b.random.uniform(0.5, 2))),
    "softmax_widening": (
        EIGHT,
        lambda b: function(b, "SOFTMAX", (2.0**-16, -32768), "Softmax", dtype="int16", beta=1.0),
    ),
    "log_softmax": (EIGHT, lambda b: function(b, "LOG_SOFTMAX", (1 / 16, 127), "LogSoftmax")),
    "l2_normalization": (EIGHT, lambda b: function(b, "L2_NORMALIZATION", (1 / 128, 0), "L2Norm")),
    "l2_normalization_short": (
        EIGHT,
        lambda b: function(b, "L2_NORMALIZATION", (1 / 128, 0), "L2Norm", rows=(900, 2)),
    ),
    "rsqrt_16": (SIXTEEN, rsqrt),
    "squared_difference": (BOTH, lambda b: broadcasting(b, "SQUARED_DIFFERENCE", "SquaredDifference", 90)),
    "div": (EIGHT, lambda b: broadcasting(b, "DIV", "Div", 2 ** b.random.uniform(0, 7))),
    "div_clipped": (EIGHT, lambda b: broadcasting(b, "DIV", "Div", 4, fusedActivationFunction=RELU)),
    "quantize_32": (BOTH, widen),
    "prelu_16": (SIXTEEN, prelu),
    "matmul_16": (SIXTEEN, generated("BATCH_MATMUL", (2, 4, 9), columns=5, second_transposed=True)),
    "arg_max": (EIGHT, lambda b: arg_extreme(b, "ARG_MAX")),
    "arg_min": (EIGHT, lambda b: arg_extreme(b, "ARG_MIN")),
    "embedding": (EIGHT, embedding),
    "gather_computed": (EIGHT, gather),
}
"""The types that each file is built in, and what builds it."""
