"""`regression report merge` and `render`."""

import shutil
from pathlib import Path

import pytest
from onnx import helper

from regression.cli import main
from regression.report import store, terminal
from tests.support.entries import failing, passing, write_report
from tests.support.projects import assemble


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shard(name, *entries):
    write_report(Path(name), entries)
    Path(name, "failures/conv2").mkdir(parents=True)
    Path(name, "failures/conv2/case.toml").write_text(name)


def reproducers(folder):
    found = [each for entry in store.read(Path(folder))["cases"] for each in entry["divergences"]]
    return [Path(folder, each["reproducer"], "case.toml").read_text() for each in found]


def test_merged_shards_keep_their_own_reproducers(capsys):
    shard("one", passing("a"), failing("b", {"reproducer": "failures/conv2"}))
    shard("two", failing("c", {"reproducer": "failures/conv2"}))
    write_report(Path("old"), [passing("b")])
    command = ["report", "merge", "one", "two/results.json", "--out", "all", "--baseline", "old"]
    assert main(command) == 0
    assert main([*command, "--check"]) == 1
    shutil.rmtree("one")
    shutil.rmtree("two")
    assert reproducers("all") == ["one", "two"]
    assert len(list(Path("all/failures").iterdir())) == 2
    output = capsys.readouterr().out
    assert "2 of 3 cases failed" in output
    assert "new failure  b-int8" in output


def test_a_shard_can_be_the_destination():
    shard("one", failing("b", {"reproducer": "failures/conv2"}))
    shard("two", failing("c", {"reproducer": "failures/conv2"}))
    assert main(["report", "merge", "two", "one", "--out", "one"]) == 0
    assert reproducers("one") == ["one", "two"]


def test_a_pass_never_hides_a_failure_unasked(capsys):
    shard("one", failing("a"))
    shard("two", passing("a"))
    assert main(["report", "merge", "one", "two", "--out", "all"]) == 2
    assert "a-int8 is in both one (failed) and two (passed)" in capsys.readouterr().err
    assert not Path("all").exists()
    assert main(["report", "merge", "one", "two", "--out", "all", "--keep-last", "--check"]) == 0


def test_a_missing_shard_is_bad_input_and_no_cases_fail_the_check():
    shard("one")
    assert main(["report", "merge", "one", "two", "--out", "all"]) == 2
    assert main(["report", "merge", "one", "--out", "all", "--check"]) == 1


@pytest.mark.parametrize("reproducer", ["../other/failures", ".", "absent"])
def test_only_folders_inside_a_report_are_carried(reproducer):
    shard("other")
    shard("one", failing("a", {"reproducer": reproducer}))
    assert main(["report", "merge", "one", "--out", "all"]) == 0
    assert not any(path.is_dir() for path in Path("all").iterdir())
    assert "was not carried over" in store.read(Path("all"))["cases"][0]["notes"][0]


def test_render_gives_the_same_pages_again():
    shard("one", failing("b", {"reproducer": "failures/conv2"}))
    page = Path("one/index.html").read_bytes()
    Path("one/index.html").unlink()
    assert main(["report", "render", "one/results.json"]) == 0
    assert main(["report", "render", "one", "--out", "copy"]) == 0
    assert Path("one/index.html").read_bytes() == Path("copy/index.html").read_bytes() == page
    assert reproducers("copy") == ["one"]


def test_real_shards_merge_into_a_report_whose_reproducer_still_fails(project, monkeypatch):
    monkeypatch.chdir(project.path)
    for name in ("good", "bad"):
        project.case(name, stages=["float", "fixed", "csim"])
    project.run("--regression-report=old").assert_outcomes(passed=2)
    project.tamper("csim", "result.fixed['y'] = result.fixed['y'] ^ int(model.name == 'bad')")
    for index in (1, 2):
        project.run(f"--regression-shard={index}/2", f"--regression-report=shard{index}")
    assert main(["report", "merge", "shard1", "shard2", "--out", "all", "--baseline", "old", "--check"]) == 1
    shutil.rmtree("shard1")
    shutil.rmtree("shard2")
    results = store.read(Path("all"))
    assert [(each["kind"], each["case"]) for each in results["changes"]] == [("new failure", "bad")]
    (divergence,) = results["cases"][0]["divergences"]
    assert main(["check", f"all/{divergence['reproducer']}"]) == 1


def test_check_gives_a_note_once_for_all_platforms(project, capsys):
    model = assemble([helper.make_node("Relu", ["x"], ["y"])], {"x": ["N", 4]}, {"y": ["N", 4]})
    folder = project.case(
        "net", text='platforms = ["int8", "radix16"]', model=model, stages=["float", "fixed"]
    )
    assert main(["check", str(folder)]) == 0
    assert capsys.readouterr().out.count("The dynamic batch") == 1


def test_a_note_that_is_not_true_of_all_rows_names_its_own():
    entries = [passing("a", notes=["shared", "own"]), passing("b", notes=["shared"])]
    assert terminal.notes(entries) == ["shared", "a-int8: own"]
