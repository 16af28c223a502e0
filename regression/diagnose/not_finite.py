"""From a NaN or an infinity in an output to the node that made it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from regression.core.entry import DivergenceEntry
from regression.core.result import Array
from regression.diagnose.causes import Cause
from regression.diagnose.layers import file_graph
from regression.model import Model

_LARGEST_HALF = float(np.finfo(np.float16).max)


def trace(
    model: Model, stage: str, sample: int, tensors: Mapping[str, Array], in_float: Mapping[str, Array]
) -> DivergenceEntry | None:
    """`tensors` are the stage's on that sample, and `in_float` the float stage's, if that is another.

    None where neither shows the tensors before the first bad one.
    """
    graph = file_graph(model)
    nodes = [node for node in graph.nodes if node.outputs] if graph else []
    unseen: set[str] = set()
    for node in nodes:
        name = node.outputs[0]
        own, wanted = tensors.get(name), in_float.get(name)
        peak = float(np.abs(wanted).max(initial=0)) if wanted is not None and wanted.dtype.kind == "f" else 0
        is_bad = own is not None and own.dtype.kind == "f" and not np.isfinite(own).all()
        # A chip may hold such a value at the limit, so that only a later node turns it into a NaN.
        is_held = own is None or np.abs(own[np.isfinite(own)]).max(initial=0) <= _LARGEST_HALF
        if _LARGEST_HALF < peak < np.inf and is_held:
            cause = Cause.HALF_OVERFLOW
            pattern = (
                f"it reaches {peak:.3g} in float, and float16 ends at {_LARGEST_HALF:.0f}. "
                "Scale it down in the model, as by dividing the weights before it and multiplying those after"
            )
            if own is None:
                pattern += (
                    ". The stage does not show that tensor, so this holds only if it computes in float16"
                )
        elif is_bad and own is not None and _is_unmeant(own, wanted):
            if unseen.intersection(node.inputs):
                return None
            cause = Cause.NOT_FINITE
            count = np.count_nonzero(~np.isfinite(own))
            pattern = f"{count} of its {own.size} values are NaN or infinite. {_cure(node.inputs, tensors)}"
        else:
            if own is None:
                unseen.update(node.outputs)
            continue
        return DivergenceEntry(
            stage=stage,
            node=node.name,
            tensor=name,
            cause=cause.value,
            causes=[cause.value],
            first=True,
            op=node.file_op,
            sample=sample,
            pattern=pattern,
        )
    return None


def _is_unmeant(own: Array, wanted: Array | None) -> bool:
    """A mask may hold infinities on purpose, and then the float stage has them too."""
    return bool(np.isnan(own).any() or (wanted is not None and np.isfinite(wanted).all()))


def _cure(names: tuple[str, ...], tensors: Mapping[str, Array]) -> str:
    ranges = [
        f"{name!r} from {tensors[name].min():.3g} to {tensors[name].max():.3g}"
        for name in names
        if name in tensors and tensors[name].size
    ]
    given = f"It was given {' and '.join(ranges)}. " if ranges else ""
    return f"{given}Keep its operands where it is defined, as with a Clip or an epsilon"
