"""Samples are read as they are needed, and are the same however they are asked for."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

import regression
from regression import RegressionError, samples
from regression.core import cache
from regression.core.result import TensorSpec
from regression.toolchains.builtin import calibration
from tests.support.onnx_text import save

X = TensorSpec("x", (1, 4, 6, 3), np.dtype("float32"))
PIXELS = np.random.RandomState(0).randint(0, 256, (7, *X.shape)).astype(np.uint8)
DATA = PIXELS.astype(np.float32)


def load(source, spec=X):
    return samples.load(source, [spec], options=samples.Options.parse({"images": {}}, "case")).inputs


@pytest.fixture
def mixed(tmp_path):
    np.save(tmp_path / "a.npy", DATA[:3])
    np.savez_compressed(tmp_path / "b.npz", x=DATA[3:6])
    Image.fromarray(PIXELS[6, 0]).save(tmp_path / "c.png")
    return load([str(tmp_path / name) for name in ("a.npy", "b.npz", "c.png")])


@pytest.mark.parametrize(
    ("most_bytes", "sizes"), [(1, [1] * 7), (2 * X.nbytes, [2, 2, 2, 1]), (1 << 20, [7])]
)
def test_batches_join_to_the_whole_and_have_its_digest(mixed, most_bytes, sizes):
    batches = [batch["x"] for batch in mixed.batches(most_bytes)]
    assert list(map(len, batches)) == sizes
    np.testing.assert_array_equal(np.concatenate(batches), DATA, strict=True)
    assert cache.digest(mixed.fingerprint) == cache.digest({"x": DATA})


def test_any_samples_can_be_taken_and_know_their_files(mixed):
    order = [6, 2, 3, 0, 0]
    np.testing.assert_array_equal(mixed.take(order)["x"], DATA[order])
    assert [mixed.file(index).name for index in order[:3]] == ["c.png", "a.npy", "b.npz"]


def test_a_photo_is_decoded_once_and_only_when_it_is_needed(tmp_path):
    Image.fromarray(PIXELS[0, 0]).save(tmp_path / "1.png")
    (tmp_path / "2.png").write_bytes(b"no picture")
    photos = load(str(tmp_path))
    photos.take([0])
    (tmp_path / "1.png").unlink()
    np.testing.assert_array_equal(photos.take([0])["x"], DATA[:1])
    with pytest.raises(RegressionError, match=r"2\.png cannot be read"):
        photos.take([1])


@pytest.mark.parametrize(("name", "write"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_a_large_array_is_never_held_whole(tmp_path, name, write):
    spec = TensorSpec("x", (1, 1 << 16), np.dtype("float32"))
    values = np.arange(128, dtype=np.float32).repeat(1 << 16).reshape(128, -1)
    write(tmp_path / name, values)
    tracemalloc.start()
    try:
        found = [batch["x"].mean() for batch in load(str(tmp_path / name), spec).batches(spec.nbytes)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == list(range(128))
    assert peak < values.nbytes / 4


@pytest.mark.parametrize("method", calibration.METHODS)
def test_calibration_does_not_depend_on_how_samples_are_stored(tmp_path, mixed, method):
    model = regression.load(save(tmp_path, "(float[1,4,6,3] x) => (float[] y) {h = Mul(x, x) y = Add(h, x)}"))
    found = calibration.calibrate(model.source_graph, mixed, model.number_format, method)
    assert found == calibration.calibrate(model.source_graph, {"x": DATA}, model.number_format, method)
    assert found["y"].scale == pytest.approx(256, rel=0.01)
