"""The graph that frontends produce and the quantiser lowers. `docs/arithmetic.md` defines its operators.

A frontend makes a source graph: the same operators and geometry with real values, to which the quantiser adds
the rest. A tensor of an already quantised file keeps its `quantization` and integer type, and other real
tensors are float32. In a source graph:

- `clamp` is an optional `[low, high]` in real values, with None for no limit.
- `weights` and `alpha` are floats, or integers less their zero point with a `weight_scale`.
- `bias` is optional. It is floats, or integers with a `bias_scale` that need not be input times weight scale.
- A `table` has `steps`, a list of `[function, *operands]`. An operand is a number or `{"step": n}`, where 0
  is the input. Functions have ONNX's names, and take its attributes as further operands.
- The `fill` of `take` is a real value, the weights of `resize_linear` run from 0 to 1, and the optional
  `beta` of `softmax` multiplies its input.
- `tflite` derives multipliers and methods exactly as TFLite Micro does. A `table` then brings its array.
- `rounding` is the file's own rule, which applies where the platform states none. `wide` asks for a 15-bit
  multiplier whatever the sum's size, and `factor_bits` rounds factors to that many bits after the point.
- `litert_NAME` and `xnnpack_NAME` replace the attribute or array NAME on platforms that follow that runtime.
  XNNPACK takes both.
- `micro_only` marks a kernel that follows TFLite Micro alone. `litert_cpu` and the array `litert_model` hold
  the CPU node that replaces it on the other platforms.
- `wide_result` makes calibration give the node's output 16 bits. `force_int16` gives its weights 16 bits too.

Two operators run on the host:

- `cpu`, with the `runtime` "onnx" or "tflite", runs the array `model`, whose inputs and outputs match the
  node's by position. Codes are dequantised and quantised around it as its types ask. A `stateful` one is
  reset between samples unless they are a sequence. With the `runtime` "variable", it writes its input to the
  named `variable`, or reads that, starting from the array `initial`. `macs` counts its work, or is None
  if we cannot. `reason` says why it is not on the device, and
  `follows` names the runtime that computes it in a TFLite file.
- `quantize` makes the device's copy of a float tensor, with ties to even, or away from zero for a TFLite
  file. It is not reported as a CPU node.
"""

from collections.abc import Container

from regression.core.ir import Graph, Node, Tensor

__all__ = ["Graph", "Node", "Tensor", "unused_name"]


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, with a number where it is taken."""
    found, count = name, 0
    while found in taken:
        count += 1
        found = f"{name}_{count}"
    return found
