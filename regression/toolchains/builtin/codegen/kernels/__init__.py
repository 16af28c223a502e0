"""One TIR kernel for each device operator of docs/arithmetic.md.

A kernel builds TIR from Python loops, and `mul` is the shortest example. Views take indices in the tensor's
own axes and broadcast, whatever their stored order. `finisher` takes a limit on a value's magnitude, and
applies the node's rounding, zero point and clamp. The limit of each sum is worked out from the weights, so
64-bit arithmetic is used only where 32 bits could overflow.

Inside a module, convolutions and pools keep their results channel-last. Inputs, outputs and dumps always have
the file's axis order. Nodes whose kernels come out identical share one function.
"""

from collections.abc import Callable, Mapping

from regression.toolchains.builtin.codegen.kernels import (
    convolution,
    elementwise,
    indexing,
    linear,
    movement,
    pooling,
    reciprocals,
    recurrent,
    softmax,
)
from regression.toolchains.builtin.codegen.kernels.kernel import Kernel

KERNELS: Mapping[str, Callable[[Kernel], None]] = {
    "conv": convolution.conv,
    "conv_transpose": convolution.conv,
    "dense": linear.dense,
    "matmul": linear.matmul,
    "add": elementwise.add,
    "sub": elementwise.add,
    "mul": elementwise.mul,
    "maximum": elementwise.extreme,
    "minimum": elementwise.extreme,
    "affine": elementwise.affine,
    "prelu": elementwise.prelu,
    "requantize": elementwise.requantize,
    "table": elementwise.table,
    "max_pool": pooling.max_pool,
    "average_pool": pooling.average_pool,
    "reduce": pooling.reduce,
    "softmax": softmax.softmax,
    "resize_linear": movement.resize_linear,
    "concat": movement.concat,
    "reshape": movement.reshape,
    "strided": movement.strided,
    "take": movement.take,
    "lstm": recurrent.lstm,
    "svdf": recurrent.svdf,
    "sigmoid": recurrent.sigmoid,
    "log_softmax": softmax.log_softmax,
    "squared_difference": elementwise.squared_difference,
    "l2_normalize": reciprocals.l2_normalize,
    "rsqrt": reciprocals.rsqrt,
    "div": reciprocals.div,
    "arg_extreme": indexing.arg_extreme,
    "lookup": indexing.lookup,
}
