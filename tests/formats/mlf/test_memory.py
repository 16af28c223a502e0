"""The workspace planner."""

import itertools
import random

import pytest

from regression.toolchains.builtin.codegen.memory import Block, pack


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_are_live_together_never_overlap(seed):
    chance = random.Random(seed)
    starts = [chance.randrange(20) for _ in range(30)]
    blocks = [Block(chance.randrange(200), start, start + chance.randrange(5)) for start in starts]

    offsets, size = pack(blocks)

    assert all(offset % 16 == 0 for offset in offsets)
    for step in range(25):
        live = [(at, at + b.size) for at, b in zip(offsets, blocks, strict=True) if b.first <= step <= b.last]
        spans = sorted(span for span in live if span[0] < span[1])
        assert all(first[1] <= second[0] for first, second in itertools.pairwise([*spans, (size, size)]))


def test_a_chain_needs_only_its_busiest_step():
    sizes = [64, 256, 128, 320, 16, 32]

    assert pack([Block(size, step, step + 1) for step, size in enumerate(sizes)])[1] == 128 + 320
