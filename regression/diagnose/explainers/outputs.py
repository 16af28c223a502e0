"""Right codes that the application turns into wrong real values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from regression.core.result import Array, Quantization
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Divergence, Explained, Explanation
from regression.diagnose.explainers.replay import replay_each
from regression.diagnose.location import Inquiry

_FEWEST_VALUES = 6


def decoding_of_an_output(inquiry: Inquiry, divergences: Sequence[Divergence]) -> Explained:
    """Only for real values that are no codes of the output, since no layer of the model could give those."""
    outputs, scales = inquiry.model.outputs.names, inquiry.model.quantization
    for divergence in divergences:
        tensor = divergence.tensor
        own, codes, actual = tensor.quantization, tensor.expected, tensor.aligned
        if tensor.name not in outputs or own is None or actual is None or codes.dtype.kind == "f":
            continue
        if actual.dtype == codes.dtype or np.unique(actual[tensor.wrong]).size < _FEWEST_VALUES:
            continue
        others = {name: scales[name] for name in (*outputs, *inquiry.model.inputs.names) if name in scales}
        decodings = dict(_decodings(codes, own, {name: one for name, one in others.items() if one != own}))
        scale, zero_point = own.aligned(codes.shape[1:])
        real = (actual - zero_point) * scale
        for text, fit in replay_each(decodings, decodings.get, own.dequantize(codes), real):
            if fit.largest_miss <= 1e-5 * float(np.abs(real).max()):
                yield divergence, Explanation.of(Cause.OUTPUT_DECODED, text, is_output=True)
                break


def _decodings(
    codes: Array, own: Quantization, others: dict[str, Quantization]
) -> Iterator[tuple[str, Array]]:
    scale, zero_point = own.aligned(codes.shape[1:])
    wide = codes.astype(np.float64)
    real = (wide - zero_point) * scale
    yield "the codes are right, but the zero point is not subtracted", wide * scale
    yield "the codes are right, but the zero point is added", (wide + zero_point) * scale
    yield "the codes are right, but the zero point is subtracted after scaling", wide * scale - zero_point
    yield "the codes are taken for real values", wide
    yield "the codes are right, but are not multiplied by the scale", wide - zero_point
    yield "the codes are right, but are divided by the scale", (wide - zero_point) / scale
    other_sign = codes.view(f"{'u' if codes.dtype.kind == 'i' else 'i'}{codes.dtype.itemsize}")
    yield f"the codes are right, but are read as {other_sign.dtype}", (other_sign - zero_point) * scale
    for name, other in others.items():
        if other.axis is None:
            yield (
                f"the codes are right, but get the scale of {name!r}",
                (wide - other.zero_point) * other.scale,
            )
    yield "a Sigmoid is applied to it", 1 / (1 + np.exp(-real))
    powers = np.exp(real - real.max(axis=-1, keepdims=True))
    yield "a Softmax is applied to it", powers / powers.sum(axis=-1, keepdims=True)
