"""Every way of storing the same samples gives the same array, and every misfit says what is wrong."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from regression import samples
from regression.core.errors import DataError, SettingsError
from regression.core.result import Quantization
from regression.frontends import FilePort


def Port(name, shape, dtype="float32", quantization=None):
    return FilePort(name, shape, dtype, quantization)


X = Port("x", (1, 3, 4, 5))
CODES = Port("x", (1, 3, 4, 5), "int8", Quantization(0.1, -3))
DATA = np.random.RandomState(0).normal(size=(12, *X.shape)).astype(np.float32)
INT8 = np.random.RandomState(1).randint(-128, 128, DATA.shape).astype(np.int8)


@pytest.fixture(autouse=True)
def _in_an_awkward_folder(tmp_path, monkeypatch):
    (tmp_path / "données [v2]").mkdir()
    monkeypatch.chdir(tmp_path / "données [v2]")


def load(source, *ports, optional=(), outputs=(), shapes=None, **options):
    loaded = samples.load(
        source,
        ports or [X],
        resolve=lambda text: Path.cwd() / text,
        options=samples.Options.parse(options, "case"),
        optional=optional,
        outputs=outputs,
        shapes=shapes,
    )
    return loaded._replace(inputs=dict(loaded.inputs))


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    assert found.flags.c_contiguous
    assert not found.flags.writeable


def raises(text, kind=DataError):
    return pytest.raises(kind, match=re.escape(text))


def write_proto(path, values, name=""):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_bytes(numpy_helper.from_array(values, name).SerializeToString())


@pytest.mark.parametrize("batch", [1, None])
@pytest.mark.parametrize(
    "stored",
    [DATA, DATA[:, 0], DATA.astype("f8"), DATA.astype(">f4"), np.asfortranarray(DATA[:, 0].astype(">f8"))],
    ids=["plain", "no batch axis", "float64", "big-endian", "fortran"],
)
def test_storage_does_not_change_the_samples(stored, batch):
    np.save("x.npy", stored)
    np.savez("named.npz", x=stored)
    np.savez_compressed("unnamed.npz", stored)
    for name in ("x.npy", "named.npz", "unnamed.npz"):
        assert_same(load(name, Port("x", (batch, 3, None, 5))).inputs["x"], DATA)


WRITERS = {
    ".npy": lambda path, sample: np.save(path, sample[0]),
    ".npz": lambda path, sample: np.savez(path, x=sample),
    ".BIN": lambda path, sample: sample.tofile(path),
    ".txt": lambda path, sample: np.savetxt(path, sample.ravel()),
    ".pb": write_proto,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_folder_or_glob_is_read_in_numeric_order(suffix):
    Path("set").mkdir()
    for index, sample in enumerate(DATA):
        WRITERS[suffix](f"set/s{index}{suffix}", sample)
    for clutter in (f"._s1{suffix}", "notes.md"):
        Path("set", clutter).write_text("1\n")
    assert_same(load("set").inputs["x"], DATA)
    assert_same(load(f"**/s*{suffix}").inputs["x"], DATA)
    assert_same(load([f"set/s3{suffix}", f"set/s1{suffix}"]).inputs["x"], DATA[[3, 1]])


@pytest.mark.parametrize("suffix", [".npy", ".BIN", ".txt"])
def test_channels_last_is_taken_where_declared(suffix):
    WRITERS[suffix](f"x{suffix}", DATA[None, :, 0].transpose(0, 1, 3, 4, 2))
    assert_same(load(f"x{suffix}", channels_last=True).inputs["x"], DATA)


def test_channels_last_leaves_a_channel_last_model_alone():
    stored = np.moveaxis(DATA, 2, -1).copy()
    stored.tofile("x.bin")
    assert_same(load("x.bin", Port("x", (1, 4, 5, 3)), channels_last=True).inputs["x"], stored)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (np.moveaxis(DATA, 2, -1), "declare `channels_last = true`"),
        (DATA.reshape(12, 60), "has shape [12, 60], which does not fit input 'x' (float32 [1, 3, 4, 5])"),
        (DATA[:0], "holds no samples"),
        (np.float32(1), "has shape []"),
        (INT8.view(np.uint8), "holds uint8, but input 'x'"),
        (DATA.astype(np.complex64), "holds complex64"),
        (np.where(np.arange(12).reshape(12, 1, 1, 1, 1) == 7, np.nan, DATA), "nan in sample 7"),
        (np.full(DATA.shape, 1e300), "1e+300 in sample 0"),
    ],
)
def test_a_misfit_is_named(stored, message):
    np.save("x.npy", stored)
    with raises(message):
        load("x.npy")


def test_a_quantised_input_takes_its_codes_or_reals_and_no_other_integers():
    for stored, expected in ((INT8, INT8), (DATA.astype("f8"), DATA)):
        np.save("x.npy", stored)
        assert_same(load("x.npy", CODES).inputs["x"], expected)
    np.save("x.npy", INT8.view(np.uint8))
    with raises("takes int8 codes or real values"):
        load("x.npy", CODES)


def test_plain_integers_change_type_only_with_their_values_intact():
    rate = Port("rate", (), "int32")
    np.save("x.npy", [16000, 8000])
    assert_same(load("x.npy", rate).inputs["rate"], np.int32([16000, 8000]))
    np.save("x.npy", [2**31])
    with raises("2147483648, which is not a value of type int32"):
        load("x.npy", rate)


def test_a_scalar_given_once_holds_for_every_sample():
    np.savez("x.npz", x=DATA, rate=np.int64(16000))
    assert_same(load("x.npz", Port("rate", (), "int64"), X).inputs["rate"], np.full(12, 16000, np.int64))


def test_nothing_is_unpickled():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    np.savez("objects.npz", x=np.array([Trap()]))
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    with raises("pickled Python objects"):
        load("objects.npz")
    with raises("not a NumPy file"):
        load("pickle.npy")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pb", ".BIN"])
def test_a_file_cut_anywhere_is_bad_input(suffix):
    path = Path(f"x{suffix}")
    WRITERS[suffix](path, DATA[0])
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with raises(path.name):
            load(path.name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("inputs.npy", "Did you mean 'inputs.npz'?"),
        ("inputs.npz", "git lfs pull"),
        ("*.bin", "No sample file matches"),
        ("empty", "holds no sample file"),
        ("clip.mp3", "no known kind"),
    ],
)
def test_absent_samples_are_explained(source, message):
    Path("inputs.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("clip.mp3").write_bytes(b"RIFF")
    Path("empty").mkdir()
    with raises(message):
        load(source)


@pytest.mark.parametrize(("dtype", "port"), [("<f8", X), (">f4", X), ("<f4", CODES)])
def test_raw_bytes_of_another_type_must_be_declared(dtype, port):
    DATA.astype(dtype).tofile("x.bin")
    with raises("raw_dtype"):
        load("x.bin", port)
    assert_same(load("x.bin", port, raw_dtype=dtype).inputs["x"], DATA)


def test_raw_codes_need_no_declaration():
    INT8.tofile("x.bin")
    assert_same(load("x.bin", CODES).inputs["x"], INT8)


def test_flat_files_need_every_dimension():
    DATA.tofile("x.bin")
    dynamic = Port("x", (None, 3, None, None))
    with raises("[shapes]"):
        load("x.bin", dynamic)
    assert_same(load("x.bin", dynamic, shapes={"x": [1, 3, 4, 5]}).inputs["x"], DATA)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(encoding, newline):
    lines = ["# réglage", " 0.5 ", "", "\N{MINUS SIGN}1E-2,", '"+3"', ".25"]
    Path("x.txt").write_bytes(newline.join(lines).encode(encoding))
    assert_same(load("x.txt", Port("x", (1, 2))).inputs["x"], np.float32([[[0.5, -0.01]], [[3, 0.25]]]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n0,5\n", "line 2: expected one number, found '0,5'"),
        ("1 2 3\n", "has 3 columns"),
        ("1\n#DIV/0!\n2\n", "line 2"),
        ("1.#INF\n2\n", "line 1"),
        ('1\n""\n2\n', "line 2"),
        ("1\n2\n3\n", "has 3 numbers, but a sample of input 'x' (int8 [1, 2]) takes 2"),
        ("1\n200\n", "200, which is not a value of type int8"),
        ("1.0\n2.0\n", "may be codes"),
    ],
)
def test_doubtful_text_is_refused(text, message):
    Path("x.txt").write_text(text)
    with raises(message):
        load("x.txt", CODES._replace(shape=(1, 2)))


def test_integer_text_is_codes_unless_declared_real():
    Path("x.txt").write_text("-7\n100\n")
    port = CODES._replace(shape=(2,))
    assert_same(load("x.txt", port).inputs["x"], np.int8([[-7, 100]]))
    assert_same(load("x.txt", port, raw_dtype="float32").inputs["x"], np.float32([[-7, 100]]))


def test_several_inputs_pair_by_name_only():
    ports = (X, Port("y", (1, 2)))
    y = np.ones((12, 1, 2), np.float32)
    np.savez("both.npz", y=y, x=DATA, labels=np.arange(12))
    np.save("x.npy", DATA)
    np.save("y.npy", y)
    for source in ("both.npz", "*.npy", {"y": "both.npz", "x": ["x.npy"]}):
        inputs = load(source, *ports).inputs
        assert list(inputs) == ["x", "y"]
        assert_same(inputs["x"], DATA)
        assert_same(inputs["y"], y)
    np.save("other.npy", y[:5])
    with raises("same number of samples; found {'x': 12, 'y': 5}"):
        load({"x": "x.npy", "y": "other.npy"}, *ports)
    with raises("Name each file after its input"):
        load("other.npy", *ports)
    with raises("'y' is missing"):
        load("x.npy", *ports)
    assert list(load("x.npy", *ports, optional=["y"]).inputs) == ["x"]


def test_a_wrong_name_is_not_guessed_at():
    np.savez("x.npz", input_1=DATA)
    with raises("has ['input_1']; the model's inputs are ['input_2']"):
        load("x.npz", X._replace(name="input_2"))
    assert list(load("x.npz", CODES._replace(name="input_1_int8")).inputs) == ["input_1_int8"]
    assert list(samples.load("x.npz", [X], aliases={"input_1": "x"}).inputs) == ["x"]


def test_files_of_different_sizes_are_both_named():
    np.save("a.npy", DATA)
    np.save("b.npy", DATA[..., :2])
    with pytest.raises(DataError, match=r"a\.npy has float32 \[1, 3, 4, 5\] and .*b\.npy has"):
        load(".", Port("x", (1, 3, 4, None)))


@pytest.mark.parametrize("source", ["zoo", "zoo/test_data_set_*", "zoo/test_data_set_*/*.pb"])
def test_onnx_data_sets_bring_their_outputs(source):
    for index, sample in enumerate(DATA):
        write_proto(f"zoo/test_data_set_{index}/input_0.pb", np.int64([index]), "step")
        write_proto(f"zoo/test_data_set_{index}/input_1.pb", sample, "x")
        write_proto(f"zoo/test_data_set_{index}/output_0.pb", -sample)
    arguments = (source, X, Port("step", (1,), "int64"))
    inputs, expected, *_ = load(*arguments, outputs=[X._replace(name="y")])
    assert_same(inputs["x"], DATA)
    assert_same(inputs["step"], np.arange(12)[:, None])
    assert_same(expected["y"], -DATA)
    Path("zoo/test_data_set_3/output_0.pb").unlink()
    with raises("12 samples but 11 expected values"):
        load(*arguments, outputs=[X._replace(name="y")])


def test_a_data_set_keeps_its_batch():
    write_proto("test_data_set_0/input_0.pb", DATA[:3, 0])
    assert_same(load("test_data_set_0", Port("x", (None, 3, 4, 5))).inputs["x"], DATA[None, :3, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"raw_dtype": "object"}, "expected a number type"),
        ({"channels_last": ["z"]}, "names 'z', which is no input"),
        ({"images": {"men": 1}}, "Did you mean 'mean'?"),
    ],
)
def test_wrong_options_are_named(options, message):
    with raises(message, SettingsError):
        load("x.npy", **options)


def test_python_samples_may_be_listed_or_stacked():
    for given in (list(DATA), list(DATA[:, 0]), DATA, DATA.tolist()):
        assert_same(samples.coerce({"x": given}, [X])["x"], DATA)
    assert DATA.flags.writeable


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (DATA, "a dict of arrays by input name (['x']); found ndarray"),
        ({"x": [DATA[0], DATA[0, 0]]}, "different shapes: [1, 3, 4, 5], [3, 4, 5]"),
        ({"x": [DATA[0], INT8[0]]}, "mixes samples of different types"),
        ({"x": []}, "has shape [0]"),
        ({"x": DATA, "z": DATA}, "'z' is not one of them"),
        ({"x": DATA, 0: DATA}, "'0' is not one of them"),
    ],
)
def test_wrong_python_samples_are_named(given, message):
    with raises(message):
        samples.coerce(given, [CODES])


def test_a_table_of_file_names_and_labels_is_refused_as_such():
    Path("labels.csv").write_text("file,label\na.png,cat\nb.png,dog\n")
    with raises("has a column of text"):
        samples.load_labels(Path("labels.csv"), 2, ["cat", "dog"])


def test_labels_in_each_form():
    labels = np.int64([2, 0, 1])
    np.save("a.npy", labels.astype(">u2")[:, None])
    np.save("b.npy", np.eye(3)[labels])
    np.savez("c.npz", x=DATA, labels=labels)
    Path("d.txt").write_text("2\n0\n1\n")
    for path in Path().iterdir():
        assert_same(samples.load_labels(path, 3), labels)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2], "has shape [2]; expected 3 labels"),
        ([0, 1.5, 2], "1.5"),
        ([0, -1, 2], "start at 0"),
        (["a", "b", "c"], "class indices"),
        ([[1, 1], [0, 1], [1, 0]], "one-hot"),
    ],
)
def test_wrong_labels_are_named(labels, message):
    np.save("labels.npy", labels)
    with raises(message):
        samples.load_labels(Path("labels.npy"), 3)
