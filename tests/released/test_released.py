"""What earlier releases documented and stored keeps working.

Those releases wrote the files here, so never regenerate them. `written_by_0_1` is from commit 9bdb751.
In `written_by_a5a3be4`, the history has four nights of two cases, of which `net` fails from the third on,
and the sweep is of two operators on `tosa`.
"""

import html
import json
import re
import shutil
from pathlib import Path

import pytest

from regression.cli import main
from regression.report import sweep
from regression.report.history import History

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
DOCUMENTED = json.loads((HERE / "documented_names.json").read_bytes())
WRITTEN = HERE / "written_by_0_1"
HISTORY = HERE / "written_by_a5a3be4/history"
SWEEP = HERE / "written_by_a5a3be4/sweep.json"


def missing(names, text):
    """Those that the text does not show as code."""
    shown = re.findall(r"[\w-]+", " ".join(re.findall(r"`[^`\n]+`", text)))
    return sorted(set(names.split()) - set(shown))


# The references are written from the code, so a name that is in them exists.
def test_every_documented_command_and_flag_is_in_the_reference():
    sections = dict(part.split("\n", 1) for part in (DOCS / "commands.md").read_text("utf-8").split("\n## "))
    for command, flags in DOCUMENTED["commands"].items():
        assert missing(flags, sections[command]) == [], command


@pytest.mark.parametrize("page", ["keys", "python"])
def test_every_documented_name_is_in_the_reference(page):
    assert missing(DOCUMENTED[page], (DOCS / f"{page}.md").read_text("utf-8")) == []


def test_the_released_members_of_the_fixture_and_the_model_are_there(project):
    project.case(stages=["float", "fixed"])
    project.write(
        "cases/test_members.py",
        """
        def test_members(model_case):
            model = model_case.model
            assert (model_case.name, model_case.platform) == (model.name, model.platform) == ("net", "int8")
            assert model_case.device == model.device == "unicorn://cortex-m4"
            assert model.path.name == "model.onnx" and model_case.labels is None
            assert model.state == {} and model.build.artifacts == {}
            assert len(model_case.run("fixed", dump_level=2).fixed["hidden"]) == len(model_case.inputs["x"])
        """,
    )
    project.run(only="test_members").assert_outcomes(passed=1)


@pytest.fixture
def released(project):
    for case in ("small", "large"):
        shutil.copytree(WRITTEN / case, project.path / "cases" / case)
    return project


def test_released_goldens_pass_and_released_results_are_a_baseline(released):
    released.run(f"--regression-baseline={WRITTEN / 'results.json'}").assert_outcomes(passed=4)
    for entry in released.entries():
        held = [each["actual"] for each in entry["comparisons"] if each["reference"] == "golden"]
        assert held == ["float", "fixed"]
    changes = json.loads((released.path / "reports/results.json").read_bytes())["changes"]
    assert {each["case"] for each in changes if each["kind"] not in ("drift", "changed")} == {
        "absent",
        "known",
        "wrong",
    }


def test_released_goldens_still_catch_a_changed_code(released):
    released.tamper("fixed", 'result.fixed["y"].flat[5] ^= 1')
    released.run("--regression-stages=fixed").assert_outcomes(failed=4)
    assert released.failures().count("fixed against its golden") == 4


def test_released_results_open_whole(tmp_path):
    assert main(["report", "merge", str(WRITTEN / "results.json"), "--out", str(tmp_path)]) == 0
    old, new = (json.loads((each / "results.json").read_bytes())["cases"] for each in (WRITTEN, tmp_path))
    for before, after in zip(old, new, strict=True):
        # The reproducer's folder is not kept here, which a note then says.
        for divergence in before["divergences"]:
            divergence.pop("reproducer", None)
        assert {key: after[key] for key in before if key != "notes"} == {
            key: value for key, value in before.items() if key != "notes"
        }


def test_released_results_keep_their_doubt_about_a_simulator(tmp_path):
    results = json.loads((WRITTEN / "results.json").read_bytes())
    passed = next(entry for entry in results["cases"] if entry["case"] == "small")
    # As commit a5a3be4 wrote them for an adapter with a CAVEAT.
    passed["stages"]["csim"]["details"] = {"bit-true": "it computes in float", "layers paired": "3 of 5"}
    (tmp_path / "old.json").write_text(json.dumps(results))
    assert main(["report", "merge", str(tmp_path / "old.json"), "--out", str(tmp_path)]) == 0
    assert "not known to be bit-true, 3 of 5 layers paired" in (tmp_path / "summary.md").read_text()


def test_a_released_history_opens_whole():
    stored = [json.loads(path.read_bytes()) for path in sorted(HISTORY.iterdir())]
    history = History(HISTORY)
    assert [run["number"] for run in stored] == ["1", "2", "3", "4"]
    assert (history.runs, history.warnings) == (stored, [])


def test_a_new_run_joins_a_released_history(project):
    folder = shutil.copytree(HISTORY, project.path / "history")
    project.case()
    project.tamper("hardware", 'result.fixed["y"][:] = 0')
    result = project.run(f"--regression-history={folder}")
    result.stdout.fnmatch_lines(["*net-int8*run 3 *commit 33333333*"])
    assert project.entry()["history"]["outcomes"] == ["passed", "passed", "failed", "failed", "failed"]
    assert len(list(folder.iterdir())) == 5
    assert all(path.read_bytes() == (folder / path.name).read_bytes() for path in HISTORY.iterdir())


def test_a_released_sweep_opens_whole(tmp_path):
    stored = json.loads(SWEEP.read_bytes())
    sweep.write(tmp_path, stored)
    assert json.loads((tmp_path / "sweep.json").read_bytes()) == stored
    page = html.unescape((tmp_path / "index.html").read_text("utf-8"))
    assert "2 findings in 12 models on tosa" in page
    for finding in stored["findings"]:
        assert all(finding[key] in page for key in ("op", "cause", "case"))


def test_a_new_sweep_replaces_the_findings_of_a_released_one(tmp_path):
    shutil.copy(SWEEP, tmp_path)
    for name in ("abs-refused", "max_pool_2d-larger", "mine"):
        (tmp_path / "findings" / name).mkdir(parents=True)
    assert (
        main(["sweep", "--operators", "RELU", "--count", "1", "--jobs", "1", "--report", str(tmp_path)]) == 0
    )
    assert [path.name for path in (tmp_path / "findings").iterdir()] == ["mine"]
