"""Which samples a stage runs when it cannot run all. No clock has a part in the choice."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from regression.core.compare import decisions
from regression.core.result import Result
from regression.graph import ops
from regression.model import contract
from regression.verdict.model_case import ModelCase
from regression.verdict.runs import StageRun

_INSTRUCTIONS = 300_000_000  # a second or two of Unicorn
# Handing a sample over takes as long as this many instructions, and more for each value in it.
_PER_SAMPLE, _PER_VALUE = 300_000, 10
# A third call shows state that is left over, and gives a second class its turn.
_LEAST = 3
# An emulator of the user's own may take minutes for a sample, whatever it counts.
_OF_UNKNOWN_COST = 8
# A stale result shows only between neighbours, and layers are compared on the first samples.
LEADING = 2
_OWN_MACS = 3_000_000_000  # a second or two of NumPy
_LEAST_OWN_SAMPLES = 32


def own_samples(case: ModelCase) -> int | None:
    """On a large set with a task, how many `fixed` runs before the far quicker `csim` carries the rest.

    None for all, as when it records a golden, or when `csim` may run other code than the graph's.
    """
    model, settings = case.model, case.settings
    backends = (contract.backend(model.backend(stage)) for stage in ("fixed", "csim"))
    is_stated = case.stated_samples("fixed") or case.stated_samples("csim") or settings.layer_samples
    if is_stated or case.options.update or model.has_infer_plugins or settings.archive or settings.kernels:
        return None
    if not all(backend and backend.free_layers for backend in backends) or not (graph := model.build.graph):
        return None
    count = max(_LEAST_OWN_SAMPLES, _OWN_MACS // max(1, sum(ops.macs(node, graph) for node in graph.nodes)))
    return count if 2 * count <= case.count else None


def chosen(case: ModelCase, stage: str, count: int, leading: int, earlier: Sequence[StageRun]) -> list[int]:
    """`count` samples in rising order, from the `leading` ones on. `earlier` has the nearest first."""
    first = dict.fromkeys([*range(leading), *case.samples_in_golden(stage)])
    if earlier and earlier[0].count < count:
        first |= dict.fromkeys(earlier[0].samples)
    classes = _classes(case, next((run for run in earlier if run.count >= count), None))
    pool = list(classes)
    # After the first samples, the classes take turns, each from all over the set.
    taken: collections.Counter[object] = collections.Counter()
    turn = {}
    for sample in dict.fromkeys([*first, *(pool[index] for index in _coarse_to_fine(len(pool)))]):
        if sample in classes:
            turn[sample] = -1 if sample in first else taken[classes[sample]]
            taken[classes[sample]] += 1
    return sorted(sorted(turn, key=turn.__getitem__)[:count])


def affordable(case: ModelCase, trial: Result) -> int:
    """How many an emulator runs. `trial` is its result for the first samples, which says what one costs."""
    backend = contract.backend(trial.origin.backend)
    instructions = trial.counters.get("instructions_per_sample")
    if not (backend and backend.on_boards and instructions):
        return _OF_UNKNOWN_COST
    return max(_INSTRUCTIONS // (int(instructions) + _PER_SAMPLE + _PER_VALUE * case.port_elements), _LEAST)


def _classes(case: ModelCase, reference: StageRun | None) -> dict[int, object]:
    """Of the samples that the reference ran. With no labels, its answers tell them."""
    samples, output = reference.samples if reference else range(case.count), case.labels_output
    if case.labels is not None:
        classes = case.labels[list(samples)]
    elif reference is None or output in reference.unusable:
        classes = np.zeros(len(samples))
    else:
        classes = np.concatenate([decisions(chunk.real()) for chunk in reference.chunks(output)])
    return dict(zip(samples, classes.tolist(), strict=True))


def _coarse_to_fine(count: int) -> list[int]:
    """The last, the middle, the quarters and so on, so that any start of the list covers the whole range."""
    bits = count.bit_length()
    from_the_end = sorted(range(count), key=lambda steps: f"{steps:0{bits}b}"[::-1])
    return [count - 1 - steps for steps in from_the_end]


def evenly(samples: Sequence[int], count: int) -> list[int]:
    """At most `count` of them, at equal distances."""
    count = min(count, len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]
