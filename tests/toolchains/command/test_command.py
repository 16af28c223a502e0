"""`use = "command"`, against a tool that behaves and misbehaves as real ones do."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import regression
from regression import RegressionError
from regression.targets.boards import Device
from regression.targets.boards.leases import Lease
from tests.support import projects

TOOL = ["{{ python }}", "-S", str(Path(__file__).with_name("tool.py"))]
ODD_NAME = "a b/$(touch x); {{ 1 }} ${HOME}\né"
X = np.float32([[[1, 2, 3]], [[-4, 5, 6]], [[7, 8, -9]]])


def save_model(path, nodes, inputs, outputs):
    shapes = [dict.fromkeys(side, (1, 3)) for side in (inputs, outputs)]
    onnx.save(projects.assemble(nodes, *shapes, {"eye": np.eye(3, dtype=np.float32)}), path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    made = tmp_path / "mon modèle"
    made.mkdir()
    monkeypatch.setenv("REGRESSION_WORKDIR", str(tmp_path / "work"))
    nodes = [
        helper.make_node("MatMul", ["x", "eye"], ["inner/copy"]),
        helper.make_node("Add", ["x", "inner/copy"], [ODD_NAME]),
    ]
    save_model(made / "model.onnx", nodes, ["x"], [ODD_NAME])
    return made


def table(behaviour="works", *more, **keys):
    command = [*TOOL, behaviour, "{{ input }}", "{{ output }}", *more]
    formats = {"input_format": "float-text", "output_format": "float-text"}
    return {"use": "command", "command": command, "jobs": 1, **formats, **keys}


def load(folder, **backends):
    return regression.load(folder / "model.onnx", calibration={"x": X}, base=folder, backends=backends)


def run(folder, *words, dump_level=0, **keys):
    return load(folder, float=table(*words, **keys)).run("float", {"x": X}, dump_level)


def failure(folder, *words, **keys):
    with pytest.raises(RegressionError) as caught:
        run(folder, *words, **keys)
    return str(caught.value), Path(re.search(r"folder: (.*)", str(caught.value))[1])


def assert_doubled(result):
    """To a float32's last bit: csim and hardware floats are derived again from the codes that they lie on."""
    np.testing.assert_array_max_ulp(result.floats[ODD_NAME], 2 * X, 1)


def assert_ended(pids):
    def is_running(pid):
        status = Path(f"/proc/{pid}/status")
        return status.exists() and "zombie" not in status.read_text()

    deadline = time.monotonic() + 10
    while any(map(is_running, pids.read_text().split())):
        assert time.monotonic() < deadline, "a process was left behind"
        time.sleep(0.02)


@pytest.mark.parametrize("stage", ["float", "fixed", "csim", "hardware"])
def test_any_stage_can_be_a_command(folder, stage):
    keys = table(counters={"cycles_per_sample": r"^cycles: (\d+)"}, emulated=True)
    result = load(folder, **{stage: keys}).run(stage, {"x": X})
    assert_doubled(result)
    assert (result.counters, result.emulated) == ({"cycles_per_sample": 101}, True)


def test_printed_floats_are_compared_as_the_references_codes(folder):
    fixed = load(folder).run("fixed", {"x": X})
    for number, values in enumerate(fixed.floats[ODD_NAME]):
        np.savetxt(folder / f"{number}.txt", values, "%.4f")
    script = "import shutil, sys; shutil.copyfile(*sys.argv[1:])"
    command = ["{{ python }}", "-S", "-c", script, "{{ case }}/{{ sample }}.txt", "{{ output }}"]
    np.testing.assert_equal(
        load(folder, csim=table(command=command)).run("csim", {"x": X}).fixed, fixed.fixed
    )


def test_a_real_board_is_leased_and_a_pool_gives_a_free_one(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_LOCKS", str(tmp_path / "locks"))

    def on_hardware(**keys):
        return load(folder, hardware=table(lease_timeout=0, **keys)).run("hardware", {"x": X})

    with Lease(Device("", "command", "default"), None).attempt():
        with pytest.raises(RegressionError, match="board 'default': still in use"):
            on_hardware()
        assert_doubled(on_hardware(emulated=True))
        with pytest.raises(RegressionError, match=r"command: .*tool\.py'? crash "):
            on_hardware(behaviour="{{ board }}", board=["default", "crash"])
    assert_doubled(on_hardware())


def test_a_board_that_hangs_is_reset_and_one_that_stays_dead_is_given_up(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("REGRESSION_RUN", "one")

    def fails(message, reset):
        keys = table("hang", timeout=0.1, reset_command=["{{ python }}", "-S", "-c", reset])
        with pytest.raises(RegressionError, match=f"(?s){message}"):
            load(folder, hardware=keys).run("hardware", {"x": X})

    fails("time limit.*was reset", "pass")
    fails("time limit.*did not bring the board back.*no default", "raise SystemExit('no {{ board }}')")
    fails("found dead earlier in this run", "pass")


def test_samples_run_side_by_side_and_come_back_in_order(folder):
    command = [*TOOL, "waits for the next", "{{ inputs }}", "output_0.txt"]
    result = run(folder, command=command, jobs=2, timeout=60)
    np.testing.assert_array_equal(result.floats[ODD_NAME], 2 * X)


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ("crash", "killed by signal 6"),
        ("missing", "status 0, but output_0.txt .* is missing"),
        ("short", "2 values are too few"),
        ("stale", "output_0.txt is stale"),
    ],
)
def test_a_failure_gives_the_command_the_log_and_the_folder(folder, behaviour, cause):
    message, kept = failure(folder, behaviour)
    assert re.search(f"sample 0.*{cause}.*command: .*tool.py'? {behaviour} .*last words", message, re.DOTALL)
    assert [path.name for path in kept.parent.iterdir()] == ["000000"]
    assert (kept / "input_0.txt").read_text() == "1\n2\n3\n"


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
@pytest.mark.parametrize(
    ("behaviour", "timeout", "cause"), [("hang", 2, "limit of 2 s"), ("leaves", 60, "missing")]
)
def test_a_failure_leaves_no_process_behind_even_in_another_session(folder, behaviour, timeout, cause):
    message, kept = failure(folder, behaviour, timeout=timeout)
    assert cause in message
    assert_ended(kept / "pids")


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
def test_the_first_failure_stops_the_samples_under_way(folder):
    message, kept = failure(folder, "one fails", jobs=2)
    assert "sample 1, exited with status 3" in message
    assert_ended(kept.with_name("000000") / "pids")
    assert not kept.with_name("000002").exists()


def test_folders_go_where_asked_and_are_kept_only_when_asked(folder):
    run(folder, workdir="scratch")
    assert list((folder / "scratch").iterdir()) == []
    kept = Path(run(folder, workdir="scratch", keep=True).details["work_folder"])
    assert kept.parent == folder / "scratch"
    assert "is missing" in failure(folder, "missing", workdir="scratch", keep=True)[0]
    assert (kept / "000002" / "output_0.txt").exists()


def test_names_stay_text_in_arguments_and_in_the_ini(folder):
    (folder / "run.ini.j2").write_text("name = {{ output.name }}\nshape = {{ output.shape | join('x') }}\n")
    script = "import shutil, sys; open('seen', 'w').write(sys.argv[1]); shutil.copy(*sys.argv[2:])"
    command = ["{{ python }}", "-S", "-c", script, "{{ output.name }}", "{{ input }}", "{{ output }}"]
    result = run(folder, command=command, template="run.ini.j2", output_file="{{ name }}", keep=True)
    sample = Path(result.details["work_folder"], "000000")
    assert (sample / "seen").read_text() == ODD_NAME
    assert (sample / "run.ini").read_text().splitlines() == [
        "name = " + ODD_NAME.replace("\n", "\\n"),
        "shape = 1x3",
    ]


def test_layers_are_read_where_the_tool_dumps_them(folder):
    keys = {"layer_file": "layers/{{ name }}.txt", "dump_level": 2}
    np.testing.assert_array_equal(
        run(folder, "works", "layers/inner_copy.txt", **keys).floats["inner/copy"], X
    )
    assert "dumped no layer" in failure(folder, **keys)[0]


def test_outputs_known_by_position_can_be_reordered(folder):
    nodes = [helper.make_node("Identity", ["x"], ["same"]), helper.make_node("Add", ["x", "x"], ["twice"])]
    save_model(folder / "model.onnx", nodes, ["x"], ["same", "twice"])
    result = run(
        folder, command=[*TOOL, "works", "{{ input }}", "{{ outputs }}"], output_order=["twice", "same"]
    )
    np.testing.assert_array_equal([result.floats["same"], result.floats["twice"]], [X, 2 * X])


def test_state_is_fed_back_between_samples(folder):
    save_model(folder / "model.onnx", [helper.make_node("Add", ["x", "x"], ["y"])], ["x"], ["y"])
    model = regression.load(folder / "model.onnx", state={"x": "y"}, backends={"float": table()})
    np.testing.assert_array_equal(model.run("float", {"x": X}).floats["y"], [2 * X[0], 4 * X[0], 8 * X[0]])


def test_codes_are_the_built_in_toolchains_when_the_tool_has_no_scales(folder):
    save_model(folder / "model.onnx", [helper.make_node("Relu", ["x"], ["y"])], ["x"], ["y"])
    script = "import shutil, sys, tarfile; assert tarfile.is_tarfile(sys.argv[1]); shutil.copy(*sys.argv[2:])"
    command = ["{{ python }}", "-S", "-c", script, "{{ archive }}", "{{ input }}", "{{ output }}"]
    model = load(folder, csim=table(command=command, input_format="4W4C8B", output_format="4W4C8B"))
    result = model.run("csim", {"x": X})
    np.testing.assert_array_equal(result.fixed["y"], model.quantize_inputs({"x": X})["x"])
    assert result.quantization["y"] == model.build.quantization["y"]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (["a", "b"], {"a": 0.5, "b": 0.25}),
        (["b", "a"], {"b": 0.5, "a": 0.25}),
        (["0", "1"], {"a": 0.5, "b": 0.25}),
        (["b", "1"], "neither by name nor by position"),
        (["0"], r"outputs \['0'\], but the model has"),
    ],
)
def test_an_ioinfo_is_paired_by_name_or_position_and_never_by_guess(folder, outputs, expected):
    save_model(folder / "model.onnx", [helper.make_node("Neg", ["x"], [name]) for name in "ab"], "x", "ab")
    x, *nodes = (
        {"name": name, "shape": [1, 3], "radix": radix} for radix, name in enumerate(["x", *outputs])
    )
    (folder / "ioinfo.json").write_text(json.dumps({"input": [x], "output": nodes}))
    model = load(folder, csim=table(scales="ioinfo.json"))
    if isinstance(expected, str):
        with pytest.raises(RegressionError, match=expected):
            model.run("csim", {"x": X})
    else:
        assert {name: model.build.quantization[name].scale for name in "ab"} == expected


class TestBuildStep:
    @pytest.fixture(autouse=True)
    def _compiler(self, folder, tmp_path, monkeypatch):
        monkeypatch.setenv("REGRESSION_CACHE", str(tmp_path / "cache"))
        (folder / "own.json").write_text(json.dumps({"x": 0.5, ODD_NAME: {"scale": 0.25, "zero_point": 1}}))
        (folder / "compile.py").write_text(
            "import os, shutil, sys\n"
            "print(len(os.listdir(sys.argv[2] + '/input_0')), file=open(sys.argv[1] + '/builds', 'a'))\n"
            "shutil.copy(sys.argv[1] + '/own.json', 'scales.json')\n"
        )

    def model(self, folder, **step):
        step = {
            "command": ["{{ python }}", "-S", "{{ case }}/compile.py", "{{ case }}", "{{ calibration }}"],
            **step,
        }
        codes = {"input_format": "text", "output_format": "text"}
        return load(
            folder, fixed=table(build=step, scales="{{ build }}/scales.json", **codes), csim=table(**codes)
        )

    def builds(self, folder):
        return (folder / "builds").read_text().split()

    def test_it_runs_once_for_all_stages_and_brings_its_own_scales(self, folder):
        model = self.model(folder)
        for stage in ("fixed", "csim"):
            result = model.run(stage, {"x": X})
            np.testing.assert_array_equal(result.fixed[ODD_NAME], 4 * X)
            np.testing.assert_array_equal(result.floats[ODD_NAME], X - 0.25)
        assert self.builds(folder) == ["3"]
        with pytest.raises(RegressionError, match="needs an archive"):
            model.run("hardware", {"x": X})

    def test_it_is_cached_only_on_declared_files(self, folder):
        def count_after(**step):
            assert self.model(folder, **step).build.quantization
            return len(self.builds(folder))

        assert [count_after(), count_after()] == [1, 2]
        assert [count_after(depends=["own.json"]), count_after(depends=["own.json"])] == [3, 3]
        for expected, name in enumerate(["own.json", "compile.py"], 4):
            (folder / name).write_text((folder / name).read_text() + "\n")
            assert count_after(depends=["own.json"]) == expected

    def test_exit_0_without_its_files_fails_and_is_not_cached(self, folder):
        for _ in range(2):
            model = self.model(folder, command=["{{ python }}", "-S", "-c", "print('all done')"], depends=[])
            with pytest.raises(RegressionError, match=r"(?s)left scales.json missing.*all done"):
                model.run("csim", {"x": X})

    def test_it_runs_even_if_no_template_mentions_it(self, folder):
        step = {"command": ["{{ python }}", "-S", "{{ case }}/compile.py", "{{ case }}", "{{ calibration }}"]}
        load(folder, csim=table(build=step)).run("csim", {"x": X})
        assert self.builds(folder) == ["3"]

    def test_it_cannot_both_need_the_archive_and_replace_its_scales(self, folder):
        with pytest.raises(RegressionError, match="only the built-in toolchain makes"):
            self.model(folder, command=["compile", "{{ archive }}"]).run("fixed", {"x": X})

    def test_a_tensor_with_no_scale_is_refused(self, folder):
        (folder / "own.json").write_text('{"x": 0.5}')
        with pytest.raises(RegressionError, match="gives no scale for 'a b"):
            self.model(folder).run("csim", {"x": X})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"comand": []}, "Did you mean 'command'"),
        ({"command": "sim in out"}, "command: expected a list"),
        ({"command": ["no-such-simulator"]}, "cannot be started"),
        ({"command": ["sim", "{{ inptu }}"]}, "'inptu' is undefined"),
        ({"output_format": "txt"}, "Did you mean 'text'"),
        ({"output_file": "../shared.txt"}, "not inside the sample's own folder"),
        ({"output_file": "input_0.txt"}, "would share the file"),
        ({"artifact": "model.nef"}, "`artifact` names .*model.nef, which cannot be found"),
        ({"template": "absent.j2"}, "cannot be read"),
        ({"counters": {"power": r"mW: (\d+)"}}, "no number for the counter 'power'"),
        ({"counters": {"power": "mW"}}, "one group"),
        ({"output_order": ["y"]}, "must name each"),
    ],
)
def test_a_wrong_setting_is_named(folder, keys, message):
    with pytest.raises(RegressionError, match=message):
        run(folder, **keys)
