"""Samples that do not fit a quantised file's input. Every stage quantises them alike, so all would agree."""

from __future__ import annotations

import numpy as np

from regression.core.compare import snr_db
from regression.core.compare.tolerance import GOOD_SNR_DB
from regression.core.result import Array, Quantization
from regression.diagnose.layers import file_graph
from regression.model import Model
from regression.verdict.findings import Findings
from regression.verdict.model_case import ModelCase
from regression.verdict.spread import evenly

_SAMPLES = 16
# Calibration by percentile clips a value in a hundred, at the most.
_MOST_CLIPPED = 0.1
# Sparse samples, such as ink or a spectrum's peaks, can lose most of their signal in a few values.
_MOST_CLIPPED_IF_LOST, _LOST_SNR_DB = 0.01, 3
_FEWEST_STEPS = 2


def check(case: ModelCase, findings: Findings) -> None:
    """A float model would show the loss by itself, and random samples claim to be like no real ones."""
    model = case.model
    if case.has_float_model or case.settings.inputs is None:
        return
    for name, values in case.samples.take(evenly(range(case.count), _SAMPLES)).items():
        scale = _file_scale(model, name) if values.dtype.kind == "f" and name not in model.state else None
        if scale and (misfit := _misfit(values, scale)):
            text = (
                f"The input {name!r} does not fit the file's scale: {misfit}. Scale the samples as they were "
                "for calibration, or quantise the model again. If this is meant, give its `float_model`."
            )
            findings.fail(None, "load", text)


def _file_scale(model: Model, name: str) -> Quantization | None:
    """That of an input which takes codes, or with which the file first quantises one that takes floats."""
    if name in model.file_quantization:
        return model.file_quantization[name]
    graph = file_graph(model)
    if graph is None or name not in graph.tensors:
        return None
    copies = [node.outputs[0] for node in graph.nodes if node.op == "quantize" and name in node.inputs]
    return graph.tensors[copies[0] if copies else name].quantization


def _misfit(values: Array, quantization: Quantization) -> str | None:
    if not values.size or not np.isfinite(values).all():
        return None
    scale, zero_point = quantization.aligned(values.shape[1:])
    codes = np.iinfo(quantization.dtype)
    low, high = ((float(code) - zero_point) * scale for code in (codes.min, codes.max))
    ranges = (
        f"The samples run from {values.min():.4g} to {values.max():.4g}, and its codes from "
        f"{np.min(low):.4g} to {np.max(high):.4g}"
    )
    clipped = np.mean((values < low - scale) | (values > high + scale))
    snr = snr_db(values, quantization.dequantize(quantization.quantize(values)))
    if clipped > (_MOST_CLIPPED_IF_LOST if snr < _LOST_SNR_DB else _MOST_CLIPPED):
        return f"{clipped:.1%} of its values are clipped. {ranges}"
    is_narrow = 0 < np.ptp(values) < _FEWEST_STEPS * np.min(scale)
    if is_narrow and snr < GOOD_SNR_DB:
        return f"its values all lie within {_FEWEST_STEPS} steps. {ranges}"
    return None
