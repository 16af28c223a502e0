"""Saving tensor sets, reading other tools' files, and `regression diff`."""

import shutil

import numpy as np
import pytest

from regression import Result, dumps
from regression.cli import main
from tests.support import pypto

NAMES = ["z/in:0", "head.0", "head/0", "Head_0", "file", "con", "../é <b>", "n" * 300]
SCALES = (0.5, -3)


def codes(seed, samples=3):
    return np.random.default_rng(seed).integers(-128, 127, (samples, 1, 2, 3), dtype=np.int8)


@pytest.fixture
def diff(capsys):
    def run(*arguments):
        status = main(["diff", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("form", ["npz", "npy", "bin", "text"])
@pytest.mark.parametrize("samples", [1, 3])
def test_every_form_keeps_names_order_types_and_scales(tmp_path, form, samples):
    fixed = {name: codes(seed, samples) for seed, name in enumerate(NAMES)}
    others = {
        "mask": codes(0, samples) > 0,
        "real": codes(1, samples) / np.float32(7),
        "n": np.arange(samples),
    }
    result = Result(fixed=fixed | others, quantization=dict.fromkeys(NAMES, SCALES))
    path = dumps.save(result, tmp_path / "a b" / ("é.npz" if form == "npz" else "é"), form)
    stored = dumps.read(path)
    assert list(stored) == list(result.fixed)
    for name, each in stored.items():
        np.testing.assert_array_equal(each.load(), result.fixed[name], strict=True)
        assert each.quantization == result.quantization.get(name)
    assert [each.name for each in (tmp_path / "a b").iterdir()] == [path.name]


@pytest.mark.parametrize("form", ["npy", "bin", "text"])
@pytest.mark.parametrize("samples", [1, 12])
def test_a_folder_with_no_index_takes_shape_and_type_from_the_other_side(tmp_path, diff, form, samples):
    tensors = {"conv/out:0": codes(0, samples), "scores": codes(1, samples) / np.float32(3)}
    expected = dumps.save(Result(fixed=tensors), tmp_path / "a.npz")
    for name, wanted in (("same", 0), ("changed", 1)):
        folder = dumps.save(Result(fixed=tensors), tmp_path / name, form)
        (folder / "index.json").unlink()
        assert diff(folder, expected)[0] == wanted
        status, printed = diff(expected, folder)
        assert status == wanted
        assert "2 of 2 tensors compared" in printed
        tensors["conv/out:0"][-1, 0, 1, 2] += 1
    assert f"sample {samples - 1} at [0, 1, 2]" in printed


def test_the_first_divergence_follows_the_order_of_a_and_unmatched_names_are_listed(tmp_path, diff):
    np.savez(tmp_path / "a.npz", z=codes(0), y=codes(1), x=codes(2), ours=codes(3))
    np.savez(tmp_path / "b.npz", x=codes(2) + 1, y=codes(1) + 1, z=codes(0), theirs=codes(3))
    a, b = tmp_path / "a.npz", tmp_path / "b.npz"
    status, printed = diff(a, b)
    assert status == 1
    assert "First divergence: y" in printed
    assert f"only in {a} (1): ours" in printed
    assert f"only in {b} (1): theirs" in printed
    assert diff(a, b, "--max-steps", 1)[0] == 0
    assert diff(a, b, "--max-steps", 1, "--require-all")[0] == 1
    assert diff(a, b, "--min-snr-db", 90)[0] == 1
    (tmp_path / "names.toml").write_text('ours = "theirs"')
    for pairs in ("ours=theirs", tmp_path / "names.toml"):
        assert diff(a, b, "--max-steps", 1, "--require-all", "--map", pairs)[0] == 0
    assert "Did you mean 'theirs'?" in diff(a, b, "--map", "ours=their")[1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"b": np.ones((2, 3))}, "Nothing was compared"),
        ({"a": np.ones((3, 2))}, "its shape is"),
        ({"a": np.ones((2, 3), np.int8)}, "its dtype is"),
        ({"a": np.full((2, 3), np.nan)}, "NaN"),
    ],
)
def test_nothing_passes_unchecked(tmp_path, diff, other, message):
    np.savez(tmp_path / "a.npz", a=np.ones((2, 3)))
    np.savez(tmp_path / "b.npz", **other)
    status, printed = diff(tmp_path / "a.npz", tmp_path / "b.npz", "--atol", 1)
    assert status == 1
    assert message in printed


def test_a_simulator_folder_gives_codes_or_real_values_as_the_other_side_needs(tmp_path, diff):
    for sample in range(2):
        folder = tmp_path / "sim" / f"in_{sample:06}.txt" / "mode_720"
        folder.mkdir(parents=True)
        (folder / "layer_output_y_fx.txt").write_text(f"{sample}\r\n-4\r\n")
        (folder / "layer_output_y_fl.txt").write_text(f"{sample / 2:.8f}\n-2.00000000\n")
    values = np.array([[[0, -4]], [[1, -4]], [[9, 9]]], np.int8)
    assert (
        "first 2 of 3 and 2"
        in diff(dumps.save(Result(fixed={"y": values}), tmp_path / "c"), tmp_path / "sim")[1]
    )
    np.savez(tmp_path / "codes.npz", y=values[:2])
    np.savez(tmp_path / "reals.npz", y=values[:2] / np.float32(2))
    assert [diff(tmp_path / name, tmp_path / "sim")[0] for name in ("c", "codes.npz", "reals.npz")] == [
        0,
        0,
        0,
    ]


def test_bare_bytes_on_both_sides_need_a_type_for_tolerances(tmp_path, diff):
    np.array([255, 7], "<i2").tofile(tmp_path / "a.bin")
    np.array([256, 7], "<i2").tofile(tmp_path / "b.bin")
    assert "give --dtype" in diff(tmp_path / "a.bin", tmp_path / "b.bin", "--max-steps", 1)[1]
    assert diff(tmp_path / "a.bin", tmp_path / "b.bin", "--max-steps", 1, "--dtype", "int16")[0] == 0


def test_two_pypto_runs_pair_up_though_their_addresses_differ(tmp_path, diff):
    for name, base, data in (("a", 4096, b"\1\2\3"), ("b", 8192, b"\1\0\0")):
        rows = [pypto.row(base + n, "FP8E5M2", 1, (1,), task=task) for n, task in enumerate((9, 5, 1))]
        files = pypto.write(tmp_path / name, [(base, data)], rows)
    dumps.extract(dumps.read_pypto(*files), tmp_path / "extracted")
    for second in ("b", "b/dump_tensor.txt", "extracted"):
        assert "First divergence: 0/f0_op5_raw1" in diff(tmp_path / "a", tmp_path / second)[1]
    assert diff(tmp_path / "b", tmp_path / "extracted")[0] == 0


def test_damaged_files_are_bad_input_and_not_a_difference(tmp_path, diff):
    good = dumps.save(Result(fixed={"y": codes(0)}), tmp_path / "good")
    shutil.copytree(good, tmp_path / "cut")
    (tmp_path / "cut" / "y.npy").write_bytes((good / "y.npy").read_bytes()[:-1])
    (tmp_path / "cut.npz").write_bytes(b"PK\3\4")
    np.savez(tmp_path / "pickled.npz", y=np.array([{}]))
    (tmp_path / "words").mkdir()
    (tmp_path / "words" / "layer_output_y_fx.txt").write_text("1\ntwo\n")
    (tmp_path / "empty").mkdir()
    (tmp_path / "y.npy").write_bytes((good / "y.npy").read_bytes().replace(b"}", b"("))
    index = dumps.save(Result(fixed={"y": codes(0)}), tmp_path / "typeless", "bin") / "index.json"
    index.write_text(index.read_text().replace("int8", "byte8"))
    for name in ("cut", "cut.npz", "pickled.npz", "words", "empty", "absent", "y.npy", "typeless"):
        status, printed = diff(good, tmp_path / name)
        assert status == 2
        assert name in printed


def test_a_tensor_with_no_elements_neither_fails_nor_counts(tmp_path, diff):
    np.savez(tmp_path / "both.npz", empty=np.zeros((0, 4)), y=codes(0))
    np.savez(tmp_path / "empty.npz", empty=np.zeros((0, 4)))
    status, text = diff(tmp_path / "both.npz", tmp_path / "both.npz")
    assert (status, "1 of 2 tensors compared" in text) == (0, True)
    assert diff(tmp_path / "both.npz", tmp_path / "empty.npz")[0] == 1
