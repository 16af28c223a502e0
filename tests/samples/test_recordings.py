"""Recordings as loggers, spreadsheets, sound tools and firmware keep them, read through a case."""

import json
import re
import shutil
import struct
import wave
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper

from regression.cli import main
from tests.support import projects

ROWS = np.float32([[0.5, -1.25, 3], [0.125, 2, -0.75], [1, 0.25, 8.5], [-2, 4.5, 0.0625]])


def lines(separator=",", before=(), after=(), point="."):
    rows = [[*before, *(f"{each:g}".replace(".", point) for each in row), *after] for row in ROWS]
    return "".join(separator.join(row).replace("$", str(index)) + "\n" for index, row in enumerate(rows))


class Reading:
    """A case whose model hands its input on, so that `regression dump save` shows what was read."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def write(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def case(self, inputs, shape, text="", dtype=np.float32):
        model = projects.assemble([helper.make_node("Identity", ["x"], ["y"])], {"x": shape}, {"y": shape})
        for port in (*model.graph.input, *model.graph.output):
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        onnx.save(model, self.folder / "model.onnx")
        self.write("case.toml", f'model = "model.onnx"\ninputs = {json.dumps(inputs)}\n{text}')

    def _save(self, *arguments, **keys):
        self.case(*arguments, **keys)
        (self.folder / "y.npz").unlink(missing_ok=True)
        options = ["--stage=float", "--samples=99", f"--out={self.folder / 'y.npz'}"]
        return main(["dump", "save", str(self.folder), *options])

    def samples(self, *arguments, **keys):
        assert self._save(*arguments, **keys) == 0, self._capsys.readouterr().err
        return np.load(self.folder / "y.npz")["y"]

    def refusal(self, *arguments, **keys):
        assert self._save(*arguments, **keys) == 2
        return self._capsys.readouterr().err

    def accuracy(self, *arguments, **keys):
        self.case(*arguments, **keys)
        main(["check", str(self.folder), "--stages", "float,fixed", "--report", str(self.folder / ".report")])
        (self.entry,) = json.loads((self.folder / ".report/results.json").read_bytes())["cases"]
        return self.entry["stages"]["float"]["accuracy"]

    def printed(self):
        return self._capsys.readouterr().out


@pytest.fixture
def reading(tmp_path, capsys):
    return Reading(tmp_path, capsys)


TABLES = {
    "plain": lines(),
    "heading": "ax,ay,az\n" + lines(),
    "title and units": "Logger v2\nSample rate,100\n\nax,ay,az\ng,g,g\n" + lines() + "End of log\n",
    "padded title and empty rows": "Run 7,,\n,,\nax,ay,az\n" + lines().replace("\n", "\n,,\n"),
    "tabs": "ax\tay\taz\n" + lines("\t"),
    "spaces": lines("   "),
    "semicolons and decimal commas": "sep=;\nax;ay;az\n" + lines(";", point=","),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', lines(";", point=",")).replace(";", ","),
    "trailing commas and CRLF": lines(", ", after=[""]).replace("\n", "\r\n"),
    "time": "Time (ms),aX,aY,aZ\n" + lines(before=["10$"]),
    "dates": lines(before=["2024-05-01 10:00:0$"]),
    "pandas index": ",0,1,2\n" + lines(before=["$"]),
    "index": "index,ax,ay,az\n" + lines(before=["$"]),
    "a column of words": "ax,ay,az,status\n" + lines(after=["ok"]),
    "an empty last column": "Time (ms),ax,ay,az,notes\n" + lines(before=["10$"], after=[""]),
    "the same with tabs": "Time (ms)\tax\tay\taz\tnotes\n" + lines("\t", before=["10$"], after=[""]),
    "bars": lines(" | "),
    "spacer column": "ax,,ay,az\n" + re.sub(r"(?m)^([^,\n]+),", r"\1,,", lines()),
    "two logs joined": "ax,ay,az\n" + lines().replace("\n1,", "\nax,ay,az\n1,"),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_row_is_a_sample_however_the_table_was_saved(reading, form):
    reading.write("log.CSV", TABLES[form])
    np.testing.assert_array_equal(reading.samples("log.CSV", [1, 3])[:, 0], ROWS)


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        ([1, 2, 3], "", ROWS.reshape(2, 1, 2, 3)),
        ([1, 2, 3, 1], "", ROWS.reshape(2, 1, 2, 3, 1)),
        ([1, 6], "", ROWS.reshape(2, 1, 6)),
        ([1, "steps", 3], "", ROWS.reshape(1, 1, 4, 3)),
        ([1, 3, 4], "channels_last = true", ROWS.T.reshape(1, 1, 3, 4)),
        ([1, 2], 'columns = ["AZ", 0]', ROWS[:, None, [2, 0]]),
    ],
)
def test_rows_are_time_steps_where_the_input_has_several(reading, shape, text, expected):
    reading.write("log.csv", TABLES["heading"])
    np.testing.assert_array_equal(reading.samples("log.csv", shape, text), expected)


@pytest.mark.parametrize("heading", ["Id,Iq", "T,RH", "step,frame"])
def test_a_column_is_not_dropped_for_its_name(reading, heading):
    reading.write("log.csv", f"{heading}\n1,2\n3,4\n")
    assert reading.samples("log.csv", [1, 2]).ravel().tolist() == [1, 2, 3, 4]


def test_a_heading_of_numbers_is_settled_by_its_names(reading):
    reading.write("log.csv", "0,1\n0.5,1.5\n")
    assert reading.samples("log.csv", [1, 2], 'columns = ["0", "1"]').ravel().tolist() == [0.5, 1.5]


def test_a_run_says_what_it_read(reading):
    reading.write("logs/1.csv", "Logger v2\n" + TABLES["time"])
    reading.write("logs/notes.md", "Recorded on the bench.")
    reading.write("logs/labels.txt", "2\n1\n2\n1\n")
    assert reading.accuracy("logs", [1, 3], 'labels = "logs/labels.txt"') == 1
    said = (
        "4 samples from 1 file; columns aX, aY, aZ; "
        "left out labels.txt, notes.md, column Time (ms), lines of text above or below the rows"
    )
    assert reading.entry["samples_read"] == {"inputs": said}
    assert said in reading.printed()


def test_tables_with_the_same_headings_are_read_in_one_order(reading):
    reading.write("logs/1.csv", "ax,ay\n1,2\n")
    reading.write("logs/2.tsv", "AY\tAX\n4\t3\n")
    assert reading.samples("logs", [1, 2]).ravel().tolist() == [1, 2, 3, 4]
    reading.write("same.py", "def preprocess(rows):\n    return rows * 1.0")
    assert reading.samples("logs", [1, 2], 'preprocess = "same.py"').ravel().tolist() == [1, 2, 3, 4]
    reading.write("logs/3.csv", "gx,ax\n5,6\n")
    assert "3.csv has the columns gx, ax, and" in reading.refusal("logs", [1, 2])
    assert reading.samples("logs", [1, 2], "columns = [0, 1]").ravel().tolist() == [1, 2, 4, 3, 5, 6]


def test_a_clock_of_an_unknown_name_does_not_enter_a_flat_input(reading):
    reading.write("log.csv", "uptime,ax\n" + "".join(f"{10 * row},{row % 3}.5\n" for row in range(8)))
    assert 'columns = ["ax"] or columns = ["uptime", "ax"]' in reading.refusal("log.csv", [1, 8])
    assert reading.samples("log.csv", [1, 8], 'columns = ["ax"]').max() == 2.5
    assert reading.samples("log.csv", [1, 8], 'columns = ["uptime", "ax"]').max() == 70


@pytest.mark.parametrize(
    ("content", "shape", "message"),
    [
        ("a,b,c\n1,N/A,3\n" + lines(), [1, 3], "line 2: expected a number in column 2, found 'N/A'"),
        (lines() + "1,,3\n", [1, 3], "line 5: expected a number in column 2"),
        ("a,b,c\n1,2,3\n4,NA,6\n7,,9\n", [1, 2], "line 3: expected a number in column 2"),
        ("0.5x,1.5\n2.5,3.5\n4.5,5.5\n", [1, 2], "line 1: expected a number in column 1"),
        (",1.5\n2.5,3.5\n4.5,5.5\n", [1, 2], "line 1: expected a number in column 1"),
        ("0.5x\n2.5\n4.5\n", [1, 1], "line 1: expected a number in column 1"),
        ("0,1,2\n7,5,9\n", [1, 3], "may be data, or the heading that pandas gives"),
        ("0,1,2\n0.5,1.5,2.5\n", [1, 3], 'as in columns = ["0", "1", "2"]'),
        ("temp,hum\n20.5,45%\n21.5,46%\n", [1, 2], "line 2: expected a number in column 2, found '45%'"),
        ("[0.5, 1.5, 2.5]\n" * 3, [1, 3], "line 1: expected a number in column 1, found '[0.5'"),
        ("12:00:01.1 -> 0.5,1.5,2.5\n" * 3, [1, 6], "line 1: expected a number in column 1"),
        ("time,ax\n0,0.5\n10,0.25\n", [1, 2], 'columns = ["ax"] or columns = ["time", "ax"]'),
        (TABLES["time"], [1, 12], 'columns = ["aX", "aY", "aZ"] or'),
        ("temp,door\n20.5,open\n19.5,shut\n", [1, 2], 'columns = ["temp"]'),
        ("Id,Iq,speed\n0.5,1.5,7\n0.75,2.5,8\n", [1, 2], "3 columns (Id, Iq, speed), which do not fit"),
        (lines() + "sensor lost\n" + lines(), [1, 3], "line 5: expected 3 values, found 'sensor lost'"),
        (lines() + "N/A,N/A,N/A\n", [1, 3], "line 5: expected a number in column 1"),
        ("1.234,5;6\n7;8\n", [1, 2], "line 1"),
        (lines() + "1,2", [1, 3], "line 5: expected 3 values"),
        ("1,2\n" + lines(), [1, 3], "line 1: expected 3 values"),
        ("1,234;5;6\n7;8;9\n", [1, 3], "line 1: the comma in '1,234' may be"),
        ("0,5\n1,25\n2,5\n3,5\n", [1, 4], "one with a decimal comma"),
        ("0,5\n1,05\n", [1, 2], "one with a decimal comma"),
        ("a,b,c\n" + lines(), [1, 2], "3 columns (a, b, c), which do not fit"),
        (lines(), [1, 3, 12], "declare `channels_last = true`"),
        (lines(), [1, 3, 3], "has 4 rows, but a sample of input 'x' (float32 [1, 3, 3]) takes 3"),
    ],
)
def test_a_doubtful_table_is_refused(reading, content, shape, message):
    reading.write("log.csv", content)
    assert message in reading.refusal("log.csv", shape)


@pytest.mark.parametrize(
    ("source", "dtype", "expected"),
    [
        (
            "alignas(16) const float in[2][2] PROGMEM = {{.5f, -1e1F}, /* 7, */ {(float)3, 0x1p-1},};",
            "f4",
            [0.5, -10, 3, 0.5],
        ),
        (
            "#if 0\nint old[] = {9};\n#endif\nstatic const int8_t x[N] = {-128, 0x7f, 010, // 5\n 3};",
            "i1",
            [-128, 127, 8, 3],
        ),
        (
            "unsigned char clip[] = {0xff, 0x80, 0x01, 0x00};\nunsigned int clip_len = 4;",
            "i1",
            [-1, -128, 1, 0],
        ),
        ("const q7_t output_ref[4] = {0, 0, 0, 0};\nconst q7_t x[4] = {1, 2, 3, 4};", "i1", [1, 2, 3, 4]),
        ("#define IMG_DATA {1, 2, \\\n 3, 4} // one image\n", "u1", [1, 2, 3, 4]),
        ('const char *s = "a[1] = {2};";\nconstexpr std::array<float, 4> v{1, 2, 3, 4};', "f4", [1, 2, 3, 4]),
    ],
)
def test_c_arrays(reading, source, dtype, expected):
    reading.write("vector.cc", source)
    assert reading.samples("vector.cc", [1, 4], dtype=dtype).ravel().tolist() == expected


def test_bytes_of_floats_are_declared_and_several_arrays_are_chosen_from(reading):
    dumped = ", ".join(f"{byte:#04x}" for byte in ROWS[0].tobytes())
    reading.write("xxd.h", f"unsigned char x[] = {{{dumped}}};")
    assert "holds uint8" in reading.refusal("xxd.h", [1, 3])
    assert reading.samples("xxd.h", [1, 3], 'raw_dtype = "float32"').ravel().tolist() == ROWS[0].tolist()
    reading.write("two.h", "float yes_1[] = {1}; float no[] = {2}; float yes_2[] = {3}; float cut[2] = {4};")
    assert "holds yes_1[1], no[1], yes_2[1], cut[1]" in reading.refusal("two.h", [1, 1])
    assert reading.samples("two.h", [1, 1], 'arrays = "yes_*"').ravel().tolist() == [1, 3]
    assert "declared with 2 values and lists 1" in reading.refusal("two.h", [1, 1], 'arrays = "cut"')


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("float x[] = {\n#ifdef LOUD\n1, 2,\n#else\n3, 4,\n#endif\n};", "has an #if"),
        ("float x[][2] = {{1}, {2, 3}, {4}};", "a row of 1 values, where 2 belong"),
        ("float x[][4] = {{1, 2}, {3, 4}};", "a row of 2 values, where 4 belong"),
        ("sample_t x[] = {{{1, 2, 3}, 0}, {{4, 5, 6}, 1}};", "holds structs"),
        ("sample_t x[] = {{1, 2, 3, 0}, {4, 5, 6, 1}};", "holds structs"),
        ("const uint32_t x[] = {0, 0x3f800000};", 'as in `raw_dtype = "float32"`'),
        ("const int8_t x[] = {1.5, 2.5};", "declared as integers, and holds fractions"),
        ("float vectors[4] = {1, 2, 3, 4}; int input_shape[2] = {1, 2};", 'such as arrays = "vectors"'),
        ("const uint32_t x[] = {0x3f800000, 0xc0000000};", 'as in `raw_dtype = "float32"`'),
    ],
)
def test_a_c_array_that_is_not_just_its_numbers_is_refused(reading, source, message):
    reading.write("vector.h", source)
    assert message in reading.refusal("vector.h", [1, 2])


def test_words_are_the_bits_of_the_declared_type(reading):
    reading.write("vector.h", "#ifndef V\nconst uint32_t x[] = {0x3f800000, 0xc0000000};\n#endif\n")
    assert reading.samples("vector.h", [1, 2], 'raw_dtype = "float32"').ravel().tolist() == [1, -2]
    reading.write("vector.h", "const uint8_t x[] = {0, 0, 128, 63, 0, 0, 0, 0x40};")
    assert reading.samples("vector.h", [1, 2], 'raw_dtype = "float32"').ravel().tolist() == [1, 2]


def test_one_c_array_of_several_does_not_feed_two_inputs(project):
    ports = {"a": [1, 2], "b": [1, 2]}
    model = projects.assemble([helper.make_node("Sub", ["a", "b"], ["y"])], ports, {"y": [1, 2]})
    folder = project.case(model=model)
    (folder / "case.toml").write_text(
        'model = "model.onnx"\ninputs = { a = "v.h", b = "v.h" }\narrays = "input_0"\ngolden = false'
    )
    (folder / "v.h").write_text("float input_0[] = {1, 2}; float input_1[] = {5, 3};")
    project.run().assert_outcomes(failed=1)
    assert "input_0 would feed both 'a' and 'b'" in project.failures()


SOUND = np.float32([0, 0.5, -1, 0.25, -0.125, 0.75])


def write_sound(path, values=SOUND, width=2, channels=1, rate=16000):
    """By the standard library, which is not what reads it."""
    codes = (np.asarray(values, np.float64) * 2.0**31).astype("<i4").view("u1").reshape(-1, 4)[:, 4 - width :]
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes((codes ^ 128 if width == 1 else codes).tobytes())


@pytest.mark.parametrize("width", [1, 2, 3, 4, "float"])
def test_sound_of_any_depth_gives_the_same_samples(reading, width):
    if width == "float":
        header = struct.pack("<4sIHHIIHH4sI", b"fmt ", 16, 3, 1, 16000, 64000, 4, 32, b"data", SOUND.nbytes)
        reading.write(
            "a.wav", b"RIFF" + struct.pack("<I", 36 + SOUND.nbytes) + b"WAVE" + header + SOUND.tobytes()
        )
    else:
        write_sound(reading.folder / "a.wav", width=width)
    np.testing.assert_array_equal(reading.samples("a.wav", [1, 6]).ravel(), SOUND)
    np.testing.assert_array_equal(reading.samples("a.wav", [1, 6], dtype=np.int16).ravel(), SOUND * 32768)


def test_a_sound_is_cut_into_samples_only_at_a_stated_rate(reading):
    write_sound(reading.folder / "a.wav", rate=48000)
    assert "at 48000 Hz, would be cut into 3 samples" in reading.refusal("a.wav", [1, 2])
    assert len(reading.samples("a.wav", [1, 2], "sample_rate = 48000")) == 3


def test_channels_rates_and_short_files(reading):
    write_sound(reading.folder / "stereo.wav", channels=2)
    assert "has 2 channels" in reading.refusal("stereo.wav", [1, 6])
    np.testing.assert_array_equal(reading.samples("stereo.wav", [1, 3], "columns = [1]").ravel(), SOUND[1::2])
    write_sound(reading.folder / "twice.wav", SOUND.repeat(2), channels=2)
    np.testing.assert_array_equal(reading.samples("twice.wav", [1, 6]).ravel(), SOUND)
    write_sound(reading.folder / "slow.wav", rate=8000)
    assert "sampled at 8000 Hz" in reading.refusal("slow.wav", [1, 6], "sample_rate = 16000")
    assert "different rates" in reading.refusal(["twice.wav", "slow.wav"], [1, 6])
    reading.write("cut.wav", (reading.folder / "slow.wav").read_bytes()[:-6])
    assert "cut short" in reading.refusal("cut.wav", [1, 3])


def test_class_folders_give_the_labels(reading):
    for name, row in {"no/1": "9,1,0", "no/2": "0,9,1", "silence/1": "1,9,0", "Yes/1": "0,1,9"}.items():
        reading.write(f"clips/{name}.csv", row)
    assert reading.accuracy("clips", [1, 3], 'classes = ["no", "silence", "yes"]') == 0.75
    assert reading.accuracy("clips", [1, 3]) == 0.25  # As Keras and PyTorch sort them: Yes, no, silence.
    assert "class 'Yes', which is not in" in reading.refusal("clips", [1, 3], 'classes = ["no", "silence"]')
    reading.write("clips/other/1.csv", "1,2,3")
    assert "has 4 classes" in reading.refusal("clips", [1, 3])


def test_a_class_keeps_the_folders_below_it(reading):
    for name, row in {"no/1": "9,1", "yes/monday/1": "1,9", "yes/tuesday/1": "9,1", "yes/2": "1,9"}.items():
        reading.write(f"clips/{name}.csv", row.replace(",", ".5,"))
    assert reading.accuracy("clips", [1, 2]) == 0.75


def test_classes_numbered_from_one_need_their_order(reading):
    reading.write("log.csv", "a,b,label\n9,1,1\n1,9,2\n")
    assert "has the class 2, and the model's 2 classes count from 0" in reading.refusal("log.csv", [1, 2])
    assert reading.accuracy("log.csv", [1, 2], 'classes = ["1", "2"]') == 1


def test_a_list_of_the_sounds_is_not_read_in_their_place(reading):
    write_sound(reading.folder / "clips/a.wav")
    reading.write("clips/esc.csv", "filename,fold\na.wav,1\n")
    assert '"clips/*.wav" or "clips/*.csv"' in reading.refusal("clips", [1, 6])
    np.testing.assert_array_equal(reading.samples("clips/*.wav", [1, 6]).ravel(), SOUND)


def test_no_file_is_left_out_for_its_name_or_place(reading):
    for name in ("label_1", "readme", "metadata"):
        reading.write(f"logs/{name}.csv", "0.5,1.5")
    assert len(reading.samples("logs", [1, 2])) == 3
    reading.write("logs/labels.csv", "0\n1\n")
    assert "labels.csv may hold labels or samples" in reading.refusal("logs", [1, 2])
    reading.write("logs/more/1.csv", "0.5,1.5")
    assert '"logs/*.csv" or "logs/**/*.csv"' in reading.refusal("logs", [1, 2])


def test_a_header_that_only_declares_an_array_is_left_out(reading):
    reading.write("vectors/a.h", "extern const float a[];")
    reading.write("vectors/a.cc", "const float a[] = {1, 2};")
    reading.write("vectors/b.h", "const float b[] = {3, 4};")
    assert reading.samples("vectors", [1, 2]).ravel().tolist() == [1, 2, 3, 4]


def test_a_glob_keeps_the_labels_of_the_listed_classes(reading):
    for name, row in {"no/1": "9.5,1", "yes/1": "9.5,1", "_noise/1": "1.5,9", "index": "1"}.items():
        reading.write(f"clips/{name}.csv", row)
    assert reading.accuracy("clips/[!_]*/*.csv", [1, 2], 'classes = ["no", "yes"]') == 0.5


@pytest.mark.parametrize("name", ["labels.txt", "labels.npy"])
def test_a_file_of_numbers_names_the_classes_that_are_numbers(reading, name):
    reading.write("log.csv", "9.5,1\n1.5,9\n")
    (np.savetxt if name.endswith("txt") else np.save)(reading.folder / name, [1, 0])
    assert reading.accuracy("log.csv", [1, 2], f'labels = "{name}"\nclasses = ["1", "0"]') == 1
    assert reading.accuracy("log.csv", [1, 2], f'labels = "{name}"\nclasses = ["cat", "dog"]') == 0


def test_a_column_or_a_file_of_labels(reading):
    reading.write("log.csv", "Label,a,b\n1,0,5\n0,3,1\n0,1,2\n1,1,2\n")
    assert reading.accuracy("log.csv", [1, 2]) == 0.75
    reading.write("names.csv", "Pets\n\nLabels\ndog\ncat\ndog\ndog\n")
    assert reading.accuracy("log.csv", [1, 2], 'labels = "names.csv"\nclasses = ["cat", "dog"]') == 1


def test_a_function_turns_a_recording_into_inputs(reading):
    write_sound(reading.folder / "a.wav")
    reading.write(
        "front.py", "def energy(sound, sample_rate):\n    return sound.reshape(2, 3) ** 2 * sample_rate"
    )
    found = reading.samples("a.wav", [1, 3], 'preprocess = "front.py:energy"')
    np.testing.assert_array_equal(found.ravel(), SOUND**2 * 16000)
    assert "Did you mean 'energy'" in reading.refusal("a.wav", [1, 3], 'preprocess = "front.py:enrgy"')
    assert "What `preprocess` made of" in reading.refusal("a.wav", [1, 4], 'preprocess = "front.py:energy"')
    reading.write("front.py", "def preprocess(sound):\n    return 1 / 0")
    assert "a.wav: ZeroDivisionError" in reading.refusal("a.wav", [1, 3], 'preprocess = "front.py"')


def test_a_function_imports_its_neighbours_and_keeps_labels_and_one_rate(reading):
    reading.write("log.csv", "a,b,label\n9,1,1\n1,9,0\n")
    reading.write("front.py", "import gains\ndef preprocess(rows):\n    return rows * gains.GAIN")
    for gain, accuracy in (("-1.0", 1), ("10.00", 0)):
        reading.write("gains.py", f"GAIN = {gain}")
        assert reading.accuracy("log.csv", [1, 2], 'preprocess = "front.py"') == accuracy
    write_sound(reading.folder / "a.wav")
    write_sound(reading.folder / "b.wav", rate=8000)
    assert "different rates" in reading.refusal(["a.wav", "b.wav"], [1, 6], 'preprocess = "front.py"')
    reading.write("front.py", "def preprocess(sound, sample_rate):\n    return sound")
    assert len(reading.samples(["a.wav", "b.wav"], [1, 6], 'preprocess = "front.py"')) == 2


def test_a_front_end_keeps_channels_and_time_apart(reading):
    def front(shape):
        nodes = [helper.make_node("Identity", ["rows"], ["f"])]
        onnx.save(projects.assemble(nodes, {"rows": shape}, {"f": shape}), reading.folder / "front.onnx")
        return 'preprocess = "front.onnx"\n'

    reading.write("log.csv", lines())
    np.testing.assert_array_equal(reading.samples("log.csv", [1, 3, 4], front([1, 3, 4]))[0, 0], ROWS.T)
    assert "Declare `channels_last = true`" in reading.refusal("log.csv", [1, 4, 3], front([1, 3, 4]))
    assert "Declare `channels_last = true`" in reading.refusal("log.csv", [1, 3, 4], front([1, 3]))
    found = reading.samples("log.csv", [1, 3, 4], front([1, 3]) + "channels_last = true")
    np.testing.assert_array_equal(found[0, 0], ROWS.T)
    assert "has 3 columns, which do not fit" in reading.refusal("log.csv", [1, 12], front([1, 6, 2]))


def test_a_front_end_model_runs_on_windows(reading):
    write_sound(reading.folder / "a.wav")
    sums = projects.assemble(
        [helper.make_node("MatMul", ["pcm", "w"], ["f"])], {"pcm": [1, 3]}, {"f": [1, 2]}, {"w": ROWS[:3, :2]}
    )
    onnx.save(sums, reading.folder / "front.onnx")
    found = reading.samples("a.wav", [1, 4, 2], 'preprocess = { model = "front.onnx", step = 1 }')
    np.testing.assert_array_equal(
        found[0, 0], [SOUND[start : start + 3] @ ROWS[:3, :2] for start in range(4)]
    )
    assert reading.samples("a.wav", [1, 4], 'preprocess = "front.onnx"').shape == (1, 1, 4)
    assert "gives 2 windows of 2 values" in reading.refusal("a.wav", [1, 8], 'preprocess = "front.onnx"')


def test_a_golden_notices_a_changed_preprocess(project):
    project.case(text='preprocess = "front.py"', golden=True, stages=["float", "fixed"])
    project.write("cases/net/front.py", "def preprocess(arrays):\n    return arrays['x'].clip(-5, 5)")
    project.run("--regression-update").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
    project.write("cases/net/front.py", "def preprocess(arrays):\n    return arrays['x'].clip(-9, 9)")
    project.run().assert_outcomes(failed=1)
    assert "`preprocess` changed since the golden" in project.failures()


def test_samples_past_the_limits_are_refused_unread(reading, monkeypatch):
    np.savez_compressed(reading.folder / "bomb.npz", x=np.zeros((1, 3), np.float32))
    packed = bytearray((reading.folder / "bomb.npz").read_bytes())
    struct.pack_into("<I", packed, packed.rindex(b"PK\x01\x02") + 24, 3 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 << 30))
    reading.write("bomb.npz", bytes(packed))
    assert re.search("would take 3,072 MiB, and .* has 2,048 MiB free", reading.refusal("bomb.npz", [1, 3]))
