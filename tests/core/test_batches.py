"""Comparisons and goldens do not depend on where batches end."""

import numpy as np
import pytest

from regression.core.compare import Comparer, Rule, Values, compare
from regression.core.result import Quantization
from regression.verdict.goldens import Output

SCALE = Quantization(0.1, 3)
CODES = np.random.RandomState(0).randint(-100, 100, (9, 20_001)).astype(np.int8)
CHANGED = CODES.copy()
CHANGED[4, ::3] += 2
CHANGED[7, 5] += 9
RULES = [
    {},
    {"max_steps": 2},
    {"atol": 0.1},
    {"min_snr_db": 60},
    {"min_snr_db": 9},
    {"min_cosine": 1},
    {"top_k": 5},
]


def batches(codes, size):
    return [Values(codes[start : start + size], None, SCALE) for start in range(0, len(codes), size)]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("limits", RULES, ids=str)
def test_a_comparison(limits, size):
    comparer = Comparer(Rule(**limits))
    for pair in zip(batches(CODES, size), batches(CHANGED, size), strict=True):
        comparer.add(*pair)
    found = comparer.result()
    assert found == compare(Values(CODES, None, SCALE), Values(CHANGED, None, SCALE), Rule(**limits))
    assert found.mismatches == 6668
    signal, noise = np.square(CODES - 3.0).sum(), np.square(CHANGED - CODES.astype(float)).sum()
    assert found.snr_db == pytest.approx(10 * np.log10(signal / noise))
    if limits == {"max_steps": 2}:
        assert found.first_sample == 7
        assert "the worst is sample 7 at [5]" in found.message


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("limits", RULES[:4], ids=str)
def test_a_golden(limits, whole):
    in_batches, at_once = (Output.record(batches(CODES, size), 9, whole=whole) for size in (2, 9))
    assert in_batches.is_whole == whole
    np.testing.assert_equal(vars(in_batches), vars(at_once))
    found = at_once.check(batches(CHANGED, 2), Rule(**limits))
    assert not found.exact
    assert found == at_once.check(batches(CHANGED, 9), Rule(**limits))
