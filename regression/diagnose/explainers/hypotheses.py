"""What may be wrong with a span, and with the chip as a whole."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from regression.core.result import Array
from regression.diagnose import causes
from regression.diagnose.explainers.sites import NodeKernel, Site
from regression.diagnose.explainers.variants import Variant, variants
from regression.diagnose.spans import Span
from regression.graph import Graph, Node, ops
from regression.graph.platforms import ROUNDING_KEYS
from regression.graph.traits import Trait, having

_EVERYWHERE = frozenset(ROUNDING_KEYS)
_CONVOLUTIONS = frozenset({"conv", "depthwise_conv"})
_PRODUCTS = _CONVOLUTIONS | set(having(Trait.PRODUCT))


class Hypothesis(NamedTuple):
    """These nodes of a span have this variant, and the others are right. They may also round otherwise."""

    variant: Variant
    nodes: tuple[Node, ...]
    rounding: str | None = None


class Claim(NamedTuple):
    """The chip has this variant in every operator with one of these keys."""

    variant: Variant
    keys: frozenset[str]


def rule_of(variant: Variant) -> str | None:
    """The rounding rule of a chip that has this variant."""
    return next((str(value) for key, value in variant.setting if key == "rounding"), None)


class Catalogue:
    """The hypotheses and claims that a graph allows."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._variants = functools.cache(lambda node: variants(node, graph))
        self._rounding = functools.cache(lambda node, rule: ops.with_rounding(node, graph, rule))
        self._key = functools.cache(lambda node: ops.rounding_key(node, graph))

    def hypotheses(self, span: Span) -> list[Hypothesis]:
        """Those that hold for a whole chip come first: they are few, and a search may have to stop early."""
        alone = [Hypothesis(each, (node,)) for node in reversed(span.nodes) for each in self._variants(node)]
        if self.suspects(span) < 2:
            return alone
        alone = [each for each in alone if not each.variant.unusual]
        present = dict.fromkeys(variant for node in span.nodes for variant in self._variants(node))
        claims = [
            Claim(each, keys)
            for keys in self._scopes(span.nodes)
            for each in present
            if rule_of(each) or not (each.setting or each.unusual)
        ]
        by_kind = filter(None, (self.implied(claim, span.nodes) for claim in claims))
        everywhere = (
            Hypothesis(each, tuple(node for node in span.nodes if each in self._variants(node)))
            for each in present
        )
        return list(dict.fromkeys([*by_kind, *everywhere, *alone]))

    def suspects(self, span: Span) -> int:
        """How many of its nodes compute anything: those that only move values have no variants."""
        return sum(bool(self._variants(node)) for node in span.nodes)

    def with_other_rounding(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """A chip may have a fault, and a rounding rule of its own as well."""
        variant, [node, *others], _ = hypothesis
        if others or variant.cause in causes.ROUNDING.values() or self._key(node) is None:
            return []
        rules = [rule for rule in causes.ROUNDING if variant in self._variants(self._rounding(node, rule))]
        return [hypothesis._replace(rounding=rule) for rule in rules if rule != node.attrs["rounding"]]

    def claims(self, fitting: Iterable[Hypothesis]) -> Iterator[Claim]:
        """What a chip's settings would have to be for these to hold."""
        for variant, nodes, _ in (each for each in fitting if each.variant.setting and not each.rounding):
            scopes = self._scopes(nodes) if rule_of(variant) else [_EVERYWHERE]
            yield from (Claim(variant, keys) for keys in scopes)

    def _scopes(self, nodes: Iterable[Node]) -> list[frozenset[str]]:
        """From the whole chip down to one kind of operator, those that touch these nodes."""
        keys = dict.fromkeys(key for node in nodes if (key := self._key(node)))
        wide = [each for each in (_EVERYWHERE, _PRODUCTS, _CONVOLUTIONS) if not each.isdisjoint(keys)]
        return [*wide, *(frozenset({key}) for key in keys)]

    def implied(self, claim: Claim, nodes: Iterable[Node]) -> Hypothesis | None:
        touched = [each for each in nodes if self._key(each) in claim.keys]
        touched = [each for each in touched if claim.variant in self._variants(each)]
        return Hypothesis(claim.variant, tuple(touched)) if touched else None

    def kernels(self, hypothesis: Hypothesis) -> dict[Node, NodeKernel]:
        def rounding_otherwise(site: Site) -> Array:
            other = self._rounding(site.node, hypothesis.rounding)
            return self._variants(other)[hypothesis.variant](Site(other, self._graph, site.operands))

        if hypothesis.rounding:
            return dict.fromkeys(hypothesis.nodes, rounding_otherwise)
        return {node: self._variants(node)[hypothesis.variant] for node in hypothesis.nodes}


def simplest(fitting: list[Hypothesis]) -> list[Hypothesis]:
    """Without those that only add to what the others say."""
    fitting = [each for each in fitting if not each.rounding] or fitting
    fitting = [each for each in fitting if not each.variant.unusual] or fitting
    # A product with a power of two is exact in float32, which then only rounds ties to even.
    exact = [each.nodes for each in fitting if rule_of(each.variant) == "single_even"]
    exact = [nodes for nodes in exact if all(np.all(node.arrays["multiplier"] == 1 << 30) for node in nodes)]
    return [each for each in fitting if rule_of(each.variant) != "float32" or each.nodes not in exact]
