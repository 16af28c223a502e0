"""The `[chips.NAME]` table under which the reference computes what the device does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from regression.core.trace import Trace
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Divergence, Explained, Explanation
from regression.diagnose.explainers.hypotheses import Claim, rule_of
from regression.diagnose.explainers.replay import ModelReplay
from regression.diagnose.location import Inquiry
from regression.graph import lowering, ops, platforms
from regression.model import Model


def other_kernels(inquiry: Inquiry, divergences: Sequence[Divergence]) -> Explained:
    """A built-in platform with other kernels for the file's operators, if it gives all that the stage did."""
    model = inquiry.model
    if inquiry.isolation is None or model.description.format != "tflite" or not model.description.quantized:
        return
    if model.platform not in platforms.NAMES or lowering.needs_calibration(model.source_graph):
        return
    usual = (model.number_format.kernels, platforms.Platform.kernels)
    others = [each for each in map(platforms.resolve, platforms.NAMES) if each.kernels not in usual]
    graphs = {platform.name: lowering.lower(model.source_graph, platform, {}) for platform in others}
    names = list(inquiry.isolation.shown)

    def reproducing(candidates: Iterable[str], trace: Trace) -> list[str]:
        replay = ModelReplay(inquiry, names, trace)
        fits = replay.compare(
            candidates,
            lambda name: replay.run_graph(graphs[name], trace.inputs, model.state, model.streaming),
        )
        return [name for name, fit in fits.items() if fit.reproduces]

    fitting = reproducing(graphs, inquiry.trace)
    if fitting and (more := next(inquiry.evidence.further(inquiry.trace), None)):
        fitting = reproducing(fitting, more)
    if not fitting:
        return
    note, table = f"the platform {fitting[0]!r} reproduces it bit for bit", {"base": fitting[0]}
    for divergence in inquiry.divergences:
        if divergence in divergences:
            yield divergence, Explanation.of(Cause.LITERT_KERNEL, note, platform=table)
        else:
            yield divergence, Explanation(platform=table)


def likeliest(model: Model, claims: Sequence[Claim], named: Sequence[Cause]) -> Claim:
    """All match the device. Take one that the diagnosis names, and for a TFLite file its runtime's rule."""
    usual = "float32" if model.description.format == "tflite" else None
    return min(claims, key=lambda each: (each.variant.cause not in named, rule_of(each.variant) != usual))


def from_claims(model: Model, claims: Sequence[Claim]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    graph = model.graph
    present = {key: node.attrs["rounding"] for node in graph.nodes if (key := ops.rounding_key(node, graph))}
    rules: dict[str, Any] = {}
    for claim in sorted(claims, key=lambda each: -len(each.keys)):
        setting = dict(claim.variant.setting)
        rule = setting.pop("rounding", None)
        if rule and "default" in claim.keys:
            rules["default"] = rule
        elif rule:
            rules |= {key: rule for key in present if key in claim.keys}
        table |= setting
    # The rule for "conv" would otherwise pass to depthwise convolutions too.
    if "conv" in rules and "depthwise_conv" in present:
        rules.setdefault("depthwise_conv", rules.get("default", present["depthwise_conv"]))
    if rules:
        table["rounding"] = rules["default"] if list(rules) == ["default"] else rules
    return table
