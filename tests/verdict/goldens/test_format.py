"""The file itself, and outputs too large to keep whole."""

from pathlib import Path

import numpy as np
import pytest

from regression import Quantization, RegressionError
from regression.compare import Rule, Values
from regression.verdict import goldens

SHAPE = (3, 4, 200, 200)
PER_CHANNEL = Quantization([0.5, 0.25, 1, 2], 0, axis=0)


def record(values):
    return goldens.Output.record([values], len(values.stored))


def pattern(dtype):
    return (np.arange(np.prod(SHAPE)) ** 2 % 251 - 125).astype(dtype).reshape(SHAPE)


def sample_golden():
    """What `format_1.npz` holds."""
    outputs = {
        "head/0": record(Values(np.array([[1, -2]], np.int8), None, Quantization(0.5, 3))),
        "head.0": record(Values(pattern(np.int8), None, PER_CHANNEL)),
    }
    floats = {"../é": record(Values(None, np.array([[0.25]], np.float32)))}
    stages = {
        "float": goldens.StageRecord(floats, None, {"accuracy": 0.5}),
        "fixed": goldens.StageRecord(outputs, 31.5, {"accuracy": 0.25}),
    }
    return goldens.Golden({"model": "ab"}, {"numpy": "2.4"}, {"x": Quantization(0.1, -7)}, stages)


def test_the_first_format_stays_readable():
    golden = goldens.read(Path(__file__).with_name("format_1.npz"))
    assert (golden.hashes, golden.versions, golden.parameters) == (
        {"model": "ab"},
        {"numpy": "2.4"},
        {"x": Quantization(0.1, -7)},
    )
    fixed = golden.stages["fixed"]
    assert (fixed.accuracy, fixed.snr_db) == (0.25, 31.5)
    assert golden.result("float").floats["../é"].tolist() == [[0.25]]
    assert (
        fixed.outputs["head/0"]
        .check([Values(np.array([[1, -2]], np.int8), None, Quantization(0.5, 3))], Rule())
        .exact
    )
    assert fixed.outputs["head.0"].check([Values(pattern(np.int8), None, PER_CHANNEL)], Rule()).exact


def test_a_large_output_takes_little_room(tmp_path):
    noise = np.random.default_rng(0).random((8, 1, 672, 672), np.float32)
    stages = {"float": goldens.StageRecord({"y": record(Values(None, noise))})}
    goldens.write(goldens.Golden({}, {}, None, stages), tmp_path / "int8.npz")
    assert (tmp_path / "int8.npz").stat().st_size < noise.nbytes / 100


@pytest.mark.parametrize("seed", range(5))
def test_any_one_element_of_a_large_output_is_seen(seed):
    where = tuple(np.random.default_rng(seed).integers(SHAPE))
    codes, floats = pattern(np.int8), pattern(np.float32)
    exact, close = (record(each) for each in (Values(codes, None, PER_CHANNEL), Values(None, floats)))
    assert close.check([Values(None, floats * np.float32(1 + 1e-6))], Rule(min_snr_db=80))
    codes[where] ^= 1
    floats[where] += 100
    assert exact.check([Values(codes, None, PER_CHANNEL)], Rule()).first_sample == where[0]
    assert not close.check([Values(None, floats)], Rule(min_snr_db=80))


def test_a_large_output_verifies_on_fewer_samples():
    assert record(Values(None, pattern(np.float32))).check([Values(None, pattern(np.float32)[:1])], Rule())


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    path = tmp_path / "int8.npz"
    goldens.write(sample_golden(), path)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            goldens.write(goldens.read(path), path)
        except RegressionError:
            refused += 1
        else:
            assert path.read_bytes() == whole
    assert refused > 100


def test_a_limit_on_each_element_also_sees_a_gross_error_in_one_that_is_not_kept():
    values = np.cos(np.arange(200_000, dtype=np.float32)).reshape(2, -1)
    recorded, rule = record(Values(None, values)), Rule(atol=1e-4)
    noisy = values + np.float32(9e-5)
    assert recorded.check([Values(None, noisy)], rule).passed
    noisy[1, 99_999] += 1
    assert "does not keep" in recorded.check([Values(None, noisy)], rule).message
