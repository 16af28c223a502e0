"""The third step: naming causes.

An explainer is a generator. It gets the inquiry and the divergences that have no cause yet, and yields each
one that it can say something of, with that `Explanation`. To add one, write it and put it in `EXPLAINERS`.
One that supposes a mistake and computes its result does so through `replay.replay_each`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from regression.diagnose.divergence import Divergence, Explained
from regression.diagnose.explainers import arithmetic, in_float, inputs, outputs, patterns, platforms, state
from regression.diagnose.location import Inquiry

Explainer = Callable[[Inquiry, Sequence[Divergence]], Explained]

EXPLAINERS: list[Explainer] = [
    # Mishandled state makes runs differ and every later tensor wrong, so it comes before all else.
    state.mishandled_state,
    patterns.changes_between_runs,
    inputs.rounding_of_an_input,
    inputs.feed_of_a_shown_input,
    outputs.decoding_of_an_output,
    # Patterns cost far less than a search through many nodes, but say less than a replay of one.
    partial(patterns.in_the_values, after_many_nodes=True),
    arithmetic.other_arithmetic,
    platforms.other_kernels,
    partial(patterns.in_the_values, after_many_nodes=False),
    inputs.feed_of_an_unseen_input,
    in_float.fault_in_a_file_node,
]
AROUND_THE_MODEL = (state.mishandled_state, inputs.feed_of_a_shown_input, inputs.feed_of_an_unseen_input)


def ask(explainer: Explainer, inquiry: Inquiry) -> Inquiry:
    """The inquiry with all that this explainer adds to it."""
    # A tensor of the wrong type or shape may have the right values, which need no explaining.
    unexplained = [each for each in inquiry.divergences if not each.causes and each.tensor.wrong.any()]
    answers = dict(explainer(inquiry, unexplained)) if unexplained else {}
    covered = {name for answer in answers.values() for name in answer.covers}
    divergences = [
        divergence.explained(answers[divergence]) if divergence in answers else divergence
        for divergence in inquiry.divergences
        if divergence in answers or divergence.tensor.name not in covered
    ]
    return replace(inquiry, divergences=_distinct(divergences, inquiry))


def ask_about_feeds(inquiry: Inquiry, names: Collection[str], *, in_any_node: bool) -> Inquiry:
    """Try these inputs again, once cutting has shown whether any node is wrong when it is fed."""
    return ask(partial(inputs.feed_of_an_unseen_input, names=names, in_any_node=in_any_node), inquiry)


def _distinct(divergences: list[Divergence], inquiry: Inquiry) -> tuple[Divergence, ...]:
    """In graph order, and with one for a fault that replays traced to its node from several tensors."""
    if inquiry.isolation is None:
        return tuple(divergences)
    first: dict[object, Divergence] = {}
    for each in divergences:
        first.setdefault((each.node, each.causes) if each.explanation.node else each, each)
    order = {node.name: index for index, node in enumerate(inquiry.model.graph.nodes)}
    return tuple(sorted(first.values(), key=lambda each: order.get(each.node.name, -1) if each.node else -1))
