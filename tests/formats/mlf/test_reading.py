"""Real metadata of versions 4 to 7, every container, and the limits that a case can set."""

import bz2
import gzip
import json
import lzma
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pytest

from regression import RegressionError, mlf
from regression.formats.mlf import consistency, files, params, view
from tests.support import old_archives
from tests.support.mlf import altered, write_folder
from tests.support.old_archives import WEIGHTS, written


@pytest.mark.parametrize(
    ("name", "version", "module", "executor", "workspace", "constants", "io", "functions"),
    [
        ("tvm-arduino-demos/v4-graph", 4, "default", "graph", 17392, 33524, 1964, 6),
        ("tvm-arduino-demos/v5-aot", 5, "default", "aot", 21312, 33524, 1964, 6),
        ("utvm_staticrt_codegen/v5-graph-llvm", 5, "default", "graph", 844, 6468, 908, 2),
        ("zephyr_confidential_ai/v5-aot", 5, "default", "aot", 1184, 0, 8, 5),
        ("match/v7-aot-cpuonly", 7, "cpuonly", "aot", 4816, 0, 4096, 1),
        ("match/v7-aot-offloaded", 7, "default", "aot", 0, 0, 4096, 0),
        ("RIOT-ML/v7-aot-usmp", 7, "default", "aot", 5336, 48952, 11872, 9),
    ],
)
def test_real_metadata(shared_mlf, name, version, module, executor, workspace, constants, io, functions):
    real = mlf.read(shared_mlf / f"{name}.metadata.json")

    assert (real.version, real.workspace_bytes, real.constants_bytes) == (version, workspace, constants)
    real.expect(name=module, executor=executor, style="full-model", io_bytes=io, function_count=functions)
    assert consistency.problems(real) == []


def test_real_details(shared_mlf):
    module = mlf.read(shared_mlf / "RIOT-ML/v7-aot-usmp.metadata.json").module()

    assert module.inputs == {"serving_default_input:0": mlf.Port("serving_default_input:0", "float32", 3136)}
    assert module.exported == datetime(2023, 5, 22, 8, 7, 21, tzinfo=UTC)
    assert module.tvm_version == "0.11.dev0"


@pytest.mark.parametrize(
    ("name", "folder", "wrong"),
    [
        ("tvm-arduino-demos/v4-graph", "runtime", [2, 10, 11]),
        ("utvm_staticrt_codegen/v5-graph-llvm", "executor", []),
    ],
)
def test_the_wrong_sids_of_a_real_archive_are_found(shared_mlf, tmp_path, name, folder, wrong):
    (tmp_path / f"{folder}-config/graph").mkdir(parents=True)
    shutil.copyfile(shared_mlf / f"{name}.metadata.json", tmp_path / "metadata.json")
    shutil.copyfile(shared_mlf / f"{name}.graph.json", tmp_path / f"{folder}-config/graph/graph.json")

    no_code, *problems = consistency.problems(mlf.read(tmp_path))

    assert no_code == "there is no code under codegen/."
    assert [each.partition(" has ")[0] for each in problems] == [f"sids: storage id {sid}" for sid in wrong]


@pytest.fixture
def graph_archive(tmp_path):
    return written(old_archives.graph_executor, tmp_path)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("top", [".", "archive"])
def test_every_container_gives_the_same_view(tmp_path, graph_archive, compress, top):
    tar = shutil.make_archive(tmp_path / "plain", "tar", graph_archive if top == "." else tmp_path, top)
    (tmp_path / "model.bin").write_bytes(compress((tmp_path / tar).read_bytes()))

    packed = mlf.read(tmp_path / "model.bin")

    assert packed.modules == mlf.read(graph_archive).modules
    np.testing.assert_array_equal(packed.module().parameters["p0"], WEIGHTS, strict=True)


def test_parameters_have_tvms_layout():
    assert params.encode({"p0": WEIGHTS}) == old_archives.parameter_file("p0", WEIGHTS)
    assert len(params.encode({})) == 32
    tensors = {"é": np.array(True), "empty": np.zeros((0, 3), np.int64), "half": np.ones(3, np.float16)}
    np.testing.assert_equal(params.decode(params.encode(tensors), "p"), tensors)


def test_reading_imports_no_tvm(graph_archive):
    code = (
        "import sys, regression; regression.mlf.read(sys.argv[1]).module().graph; print('tvm' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", code, graph_archive], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"version": 7}, "version is 5, expected 7"),
        ({"name": "kws"}, "name is 'default', expected 'kws'"),
        ({"style": "operator"}, "style is 'full-model'"),
        ({"executor": "aot"}, "executor is 'graph'"),
        ({"target": "c -mcpu=cortex-m4"}, "target is 'c -keys=cpu'"),
        ({"max_age_seconds": 60}, "exported at 2022-01-02 03:04:05"),
        ({"files": ["codegen/host/include/*.h"]}, "no file matches"),
        ({"functions": ["conv"]}, "no function's name holds 'conv'"),
        ({"function_count": 1}, "function_count is 0"),
        ({"inputs": ["x"]}, r"inputs are \['in/offset:0', 'x'\]"),
        ({"outputs": {"output0": {"dtype": "int8"}}}, "outputs.output0.dtype is float32"),
        ({"outputs": {"output0": {"size_bytes": 4}}}, "size_bytes is 16, expected 4"),
        ({"workspace_bytes": 17}, "workspace_bytes is 16, expected 17"),
        ({"max_constants_bytes": 15}, "1 over max_constants_bytes = 15"),
        ({"max_io_bytes": 0}, "io_bytes is 48"),
    ],
)
def test_each_limit_can_fail(graph_archive, limits, message):
    with pytest.raises(AssertionError, match=message):
        mlf.read(graph_archive).expect(**limits)


def test_operator_arguments_may_have_no_names_and_their_checks_can_fail(tmp_path):
    argument = {"size_bytes": 2, "shape": [2], "dtype": "int8", "input_binding": None}
    fields = {"version": 7, "model_name": "add", "export_datetime": "2024-01-02 03:04:05Z", "target": ["c"]}
    fields |= {"style": "operator", "memory": {"add": [argument, argument]}}
    (tmp_path / "metadata.json").write_text(json.dumps(fields))

    assert [port.name for port in mlf.read(tmp_path).module().arguments["add"]] == ["arg0", "arg1"]
    with pytest.raises(AssertionError, match="declares no workspace"):
        mlf.read(tmp_path).expect(max_workspace_bytes=1000)
    write_folder(tmp_path, {"codegen/host/src/lib0.c": "int32_t subtract(void* args) { return 0; }"})
    assert consistency.problems(mlf.read(tmp_path)) == ["the code does not define the operator function add."]


def test_a_misspelt_limit_is_an_error(graph_archive):
    with pytest.raises(RegressionError, match="Did you mean 'max_workspace_bytes'"):
        mlf.read(graph_archive).expect(max_workspace=1)


def test_restamping_changes_only_the_date(tmp_path, graph_archive, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")

    view.restamp(graph_archive, tmp_path / "copy.tar")

    assert mlf.read(tmp_path / "copy.tar").module().exported == datetime(1970, 1, 2, tzinfo=UTC)
    before, after = files.load(graph_archive), files.load(tmp_path / "copy.tar")
    assert [name for name in before | after if before[name] != after[name]] == ["metadata.json"]


def main(metadata):
    return metadata.get("modules", {"default": metadata})["default"]["memory"]["functions"]["main"][0]


@pytest.mark.parametrize(
    ("style", "name", "change", "message"),
    [
        (
            "graph_executor",
            "metadata.json",
            lambda m: m["memory"]["sids"][3].update(size_bytes=8),
            "id 3 has",
        ),
        ("graph_executor", "metadata.json", lambda m: m["memory"]["sids"].pop(), "id 4 is only in the graph"),
        (
            "graph_executor",
            "metadata.json",
            lambda m: m["memory"]["sids"][1].update(input_binding="z"),
            "'z'",
        ),
        (
            "graph_executor",
            "metadata.json",
            lambda m: main(m).update(constants_size_bytes=4),
            "file holds 16",
        ),
        (
            "graph_executor",
            "metadata.json",
            lambda m: m.update(export_datetime="2999-01-01 00:00:00Z"),
            "future",
        ),
        ("graph_executor", "parameters/default.params", lambda p: p.replace(b"p0", b"p1"), "no node"),
        ("graph_executor", "parameters/default.params", lambda p: p[:-1], "truncated"),
        ("graph_executor", "parameters/default.params", lambda _: params.encode({}), "weights missing"),
        (
            "graph_executor",
            "parameters/default.params",
            lambda _: old_archives.parameter_file("p0", WEIGHTS.reshape(2, 2)),
            "the graph expects float32 [1, 4]",
        ),
        (
            "graph_executor",
            "codegen/host/src/default_lib1.c",
            lambda c: c.replace(b"_add", b"_sum"),
            "fused_add",
        ),
        (
            "header_with_allocator",
            "metadata.json",
            lambda m: main(m).update(workspace_size_bytes=9),
            "says 16",
        ),
        (
            "header_with_allocator",
            "metadata.json",
            lambda m: main(m).update(inputs={n: {"dtype": "int8", "size": 4} for n in ("x", "other")}),
            "input 'in_offset_0' is none of the metadata's",
        ),
        (
            "static_workspace",
            "metadata.json",
            lambda m: main(m).update(workspace_size_bytes=8),
            "C reserves 16",
        ),
        ("workspace_pools", "codegen/host/src/default_lib0.c", lambda _: "", "define tvmgen_default_run"),
    ],
)
def test_an_archive_that_contradicts_itself(tmp_path, style, name, change, message):
    sound = written(getattr(old_archives, style), tmp_path)
    assert consistency.problems(mlf.read(sound)) == []

    problems = consistency.problems(mlf.read(altered(sound, tmp_path / "changed", name, change)))

    assert any(message in each for each in problems), problems
