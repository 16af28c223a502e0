"""One SNR for a whole output is that of its loudest part. This finds quiet parts that were wiped out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from regression.core.compare import Tolerance, snr_db
from regression.core.errors import RegressionError
from regression.core.ir import Graph, Node
from regression.core.result import Array, Tensors
from regression.graph import traits
from regression.model import Model
from regression.verdict import slices
from regression.verdict.findings import Findings
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import StageRun
from regression.verdict.spread import evenly

# A slice of zeros scores 0 dB, and one that is rounded to a single bit about 6.
_LOST_SNR_DB = 6
# Fewer values than this can round badly by chance.
_LEAST_VALUES = 8
# Below this share of the output's peak, the float values are themselves rounding noise.
_NEGLIGIBLE = 1e-7
# Ratios between the peaks of joined tensors. At the second, the quiet one has about two 8-bit steps.
_QUIET, _DROWNED = 8, 64
# Chance explains a lost slice only among this many, and only while under this share of them is lost.
_MANY_SLICES, _FEW = 8, 0.25


class _Join(NamedTuple):
    """A node that concatenates, its quietest input, and how many times louder the loudest is."""

    node: Node
    quiet: str | None
    ratio: float


def check(
    case: ModelCase, findings: Findings, reference: StageRun, run: StageRun, tolerance: Tolerance
) -> None:
    """A slice that is wiped out is so in every sample, so one chunk from all over a large set is enough."""
    model, has_float = case.model, case.has_float_model
    samples = evenly(run.shared_with(reference), run.chunk_size)
    held = slices.stated(tolerance, model.outputs)
    floats = reference.dump.result.floats if reference.dump else {}
    for name in model.outputs.names:
        if name in run.unusable or name in reference.unusable or name in findings.only_shown:
            continue
        expected, actual = (
            np.asarray(side.values(name, samples).real(), np.float64) for side in (reference, run)
        )
        if not np.isfinite(expected).all() or not snr_db(expected, actual) > _LOST_SNR_DB:
            continue
        unheld = np.ones(expected.shape[1:], bool)
        for part in held:
            if part.output == name and part.where:
                unheld[part.where] = False
        candidates = list((_lost if has_float else _silent)(expected, actual, unheld))
        join = _join(model, name, floats) if candidates else None
        ratio = join.ratio if join else 0
        # A class that no sample belongs to has a probability of nearly 0, and rightly gets the code for 0.
        are_probabilities = expected.min() >= 0 and expected.max() <= 1 + 1e-3
        if (are_probabilities and ratio < _QUIET) or not (has_float or join):
            continue
        sure = [(axis, lost) for axis, lost, grouped in candidates if grouped or ratio > _DROWNED]
        if not sure:
            continue
        axis, lost = max(sure, key=lambda each: each[1].mean())
        text = _in_words(run.stage, name, (expected, actual), axis, np.flatnonzero(lost), join)
        # With no float model, zeros may be right: the samples may lack a class, and random ones lack all.
        if has_float or (case.settings.inputs and _is_a_whole_input(model, name, float(lost.mean()))):
            findings.fail(run.stage, "compare", text)
        else:
            findings.warn(text)


def _by_slice(values: Array, axis: int) -> Array:
    return np.asarray(values.sum(tuple(each for each in range(values.ndim) if each != axis)))


def _lost(expected: Array, actual: Array, among: Array) -> Iterator[tuple[int, Array, bool]]:
    """Each axis that has lost slices, a mask of them, and whether they are too close to be chance."""
    signal, noise = np.square(expected) * among, np.square(expected - actual) * among
    present = (np.abs(expected) > _NEGLIGIBLE * np.abs(expected).max()) & among
    for axis in range(1, expected.ndim):
        counts = _by_slice(present, axis)
        lost = (_by_slice(signal, axis) < _by_slice(noise, axis) * 10 ** (_LOST_SNR_DB / 10)) & (counts > 0)
        lost &= ~_near_zero_by_chance(expected, axis, lost)
        if counts[lost].sum() >= min(_LEAST_VALUES, expected.size // expected.shape[axis]):
            yield axis, lost, _largest_group(lost, counts) >= _LEAST_VALUES


def _near_zero_by_chance(expected: Array, axis: int, lost: Array) -> Array:
    """Where the samples are alike, as noise is to a classifier, a few of many logits stay near zero.

    Those vary as much as the others do. A slice on a smaller scale varies far less.
    """
    if len(lost) < _MANY_SLICES or not 0 < lost.mean() < _FEW:
        return np.zeros_like(lost)
    spread = expected.std(tuple(other for other in range(expected.ndim) if other != axis))
    usual = np.median(spread[~lost])
    return np.asarray((usual > 0) & (spread * _QUIET > usual))


def _silent(expected: Array, actual: Array, among: Array) -> Iterator[tuple[int, Array, bool]]:
    """Where the reference is quantised too, both sides agree, and only slices of zeros show the loss."""
    for axis in range(1, expected.ndim if actual.any() else 0):
        counts = _by_slice(np.broadcast_to(among, actual.shape), axis)
        lost = (_by_slice(actual != 0, axis) == 0) & (counts > 0)
        if lost.any():
            yield axis, lost, _largest_group(lost, counts) >= 4 * _LEAST_VALUES


def _largest_group(lost: Array, counts: Array) -> int:
    """With few samples, some of many slices are small by chance. Those are scattered; a lost part is not."""
    ends = np.flatnonzero(np.diff(lost, prepend=False, append=False))
    totals = np.concatenate([[0], np.cumsum(counts)])
    return int((totals[ends[1::2]] - totals[ends[::2]]).max())


def _in_words(
    stage: str, name: str, sides: tuple[Array, Array], axis: int, positions: Array, join: _Join | None
) -> str:
    wanted, got = (each.take(positions, axis) for each in sides)
    state = f"all {got.flat[0]:g}" if np.ptp(got) == 0 else f"at {snr_db(wanted, got):.1f} dB"
    where = f"{len(positions)} of the {sides[0].shape[axis]} slices along axis {axis - 1} of output {name!r}"
    peak, cause = np.abs(sides[0]).max(), ""
    if join:
        quiet = repr(join.quiet) if join.ratio > _QUIET else "them"
        cause = f" The node {join.node.name!r} joins {quiet} with louder values."
    key = f"{name}[{', '.join([':'] * (axis - 1) + [_as_range(positions)])}]"
    if not wanted.any():
        return (
            f"Quantisation may have wiped out {where}: they are {state}, and the whole output reaches "
            f"{peak:.3g}.{cause} Give `float_model` to see what they should be, or if zeros are right, hold "
            f"them to a limit under [tolerance.fixed.outputs.'{key}']."
        )
    return (
        f"{stage} wipes out {where}: they are {state}, where float reaches {np.abs(wanted).max():.3g} and "
        f"the whole output {peak:.3g}.{cause} Give them an output of their own or more bits, name the "
        f"model's `task`, or hold them to a limit under [tolerance.fixed.outputs.'{key}']."
    )


def _as_range(positions: Array) -> str:
    """A range that holds them all, so that one limit settles it."""
    steps = set(np.diff(positions).tolist())
    step = f":{steps.pop()}" if len(steps) == 1 and steps != {1} else ""
    return f"{positions[0]}:{positions[-1] + 1}{step}"


def _join(model: Model, output: str, floats: Tensors) -> _Join | None:
    """Of the joins behind an output, the one whose inputs differ most in size, or else the nearest."""
    with contextlib.suppress(RegressionError):  # A compiled model shows no graph.
        graph = model.build.graph or model.source_graph
        joins = (_measured(node, graph, floats) for node in _joins_behind(graph, output))
        return max(joins, key=lambda each: each.ratio if each.ratio > _QUIET else 0, default=None)
    return None


def _is_a_whole_input(model: Model, output: str, share: float) -> bool:
    """Whether some join behind the output has an input of this share of its size."""
    graph = model.build.graph or model.source_graph
    return any(
        math.isclose(graph.tensors[name].size, share * graph.tensors[node.outputs[0]].size)
        for node in _joins_behind(graph, output)
        for name in node.inputs
    )


def _measured(node: Node, graph: Graph, floats: Tensors) -> _Join:
    # The quantiser may have put a rescaling between the file's tensor and the join.
    sources = {each.outputs[0]: each.inputs[0] for each in graph.nodes if each.inputs}
    names = (sources.get(name, name) if graph.tensors[name].internal else name for name in node.inputs)
    peaks = {name: float(np.abs(floats[name]).max()) for name in names if name in floats}
    peaks = {name: peak for name, peak in peaks.items() if peak > 0}
    if not peaks:
        return _Join(node, None, 1)
    return _Join(node, min(peaks, key=peaks.__getitem__), max(peaks.values()) / min(peaks.values()))


def _joins_behind(graph: Graph, output: str) -> Iterator[Node]:
    """Nearest first, as far back as the nearest nodes that compute sums of products."""
    wanted = {output}
    for node in reversed(graph.nodes):
        if wanted.intersection(node.outputs) and not traits.has(node.op, traits.Trait.PRODUCT):
            wanted.update(node.inputs)
            if node.op == "concat" or node.file_op.lower().startswith("concat"):
                yield node
