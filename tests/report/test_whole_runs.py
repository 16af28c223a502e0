"""A report is green only for a run that finished, with all its shards."""

import shutil
from xml.etree import ElementTree

import pytest

from regression.cli import main
from regression.report import store
from tests.support.entries import passing, write_report

FIXED = ["fixed"]


def check(folder="reports"):
    return main(["report", "render", folder, "--out", "rendered", "--check"])


@pytest.fixture
def green(project):
    """A project with last night's green report in place."""
    project.case(stages=FIXED)
    write_report(project.path / "reports", [passing("net")])
    assert check() == 0
    return project


@pytest.mark.parametrize(
    ("file", "text", "arguments"),
    [
        ("cases/test_other.py", "def broken(:", []),
        ("cases/test_other.py", "import os\nos.kill(os.getpid(), 9)", []),
        ("cases/conftest.py", "import not_installed", ["cases"]),
        ("cases/test_other.py", "def test_inference_too(): assert False", []),
        ("cases/test_other.py", "import pytest\ndef test_inference_too(): pytest.exit('enough', 0)", []),
        ("unused", "", ["--regression-strcit"]),
        ("unused", "", ["--regression-shard=3/2"]),
        ("unused", "", ["no/such/folder"]),
        ("unused", "", ["-m", "no_such_tag"]),
    ],
)
def test_no_green_report_outlives_a_run_that_failed(green, file, text, arguments):
    green.write(file, text)
    assert green.run(*arguments, fresh="kill" in text).ret != 0
    assert check() == 1
    for page in ("index.html", "summary.md"):
        assert "1 case passed" not in (green.path / "reports" / page).read_text(encoding="utf-8")


def test_a_withdrawn_report_is_still_the_baseline(green):
    for _ in range(2):
        green.run("no/such/folder")
    green.run("--regression-baseline=reports/results.json").assert_outcomes(passed=1)
    assert "stopped running" in {each["kind"] for each in store.read(green.path / "reports")["changes"]}
    assert not (green.path / "reports/.previous").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["--collect-only"],
        ["--setup-plan"],
        ["test_unit.py"],
        ["--keep-duplicates", "test_unit.py", "test_unit.py"],
    ],
)
def test_a_run_of_no_case_leaves_the_report_alone(green, arguments):
    green.write("test_unit.py", "def test_unit(): pass")
    before = {path: path.read_bytes() for path in (green.path / "reports").iterdir()}
    assert green.run(*arguments, only=None).ret == 0
    assert {path: path.read_bytes() for path in (green.path / "reports").iterdir()} == before


def test_a_broken_template_keeps_the_results_and_fails_them(green):
    green.write("pyproject.toml", '[tool.pytest.ini_options]\n[tool.regression]\ntemplates = "mine"')
    green.write("mine/report/index.html.j2", "{{ no_such_name }}")
    result = green.run()
    assert (result.ret, green.entry()["outcome"], check()) == (1, "passed", 1)
    result.stdout.fnmatch_lines(["FAILED: The report cannot be written*no_such_name*"])


def test_a_run_in_which_every_case_is_skipped_is_red(green):
    green.write("cases/net/case.toml", 'model = "${NEVER_SET}/model.onnx"')
    assert (green.run().ret, check()) == (1, 1)
    assert '<h1 class="failed">' in (green.path / "reports/index.html").read_text(encoding="utf-8")


def test_a_merge_that_fails_leaves_no_green_report(green):
    assert main(["report", "merge", "absent", "--out", "reports"]) == 2
    assert check() == 1


def test_a_merge_needs_each_shard_once_and_records_it_once(project, capsys):
    for name in "ab":
        project.case(name, stages=FIXED)
    for index in "123":  # The third has no case.
        project.run(
            f"--regression-shard={index}/3", f"--regression-report={index}", "--regression-history=history"
        )
    shutil.copytree("1", "copy")

    def merge(*arguments):
        capsys.readouterr()
        return main(["report", "merge", *arguments, "--check"]), capsys.readouterr().out

    assert merge("1", "2", "3", "--out=all", "--history=history")[0] == 0
    assert [len(entry["history"]["runs"]) for entry in project.entries("all")] == [1, 1]
    assert len(list((project.path / "history").iterdir())) == 2
    status, output = merge("1", "3", "--out=some")
    assert (status, check("some")) == (1, 1)
    assert "No report was given for shard 2/3" in output
    assert merge("some", "2", "--out=all")[0] == 0
    for twice in ("1", "copy"):
        status, output = merge("1", "2", "3", twice, "--out=all")
        assert status == 1
        assert "given twice" in output
    store.withdraw(project.path / "2")
    assert merge("1", "2", "3", "--out=all")[0] == 1


@pytest.mark.parametrize("workers", [(), ("-n", "1")])
def test_shards_that_dealt_out_different_cases_are_no_whole_run(project, capsys, workers):
    for name in ("one", "three", "two"):
        project.case(name, stages=FIXED)
    project.run("--regression-shard=1/2", "--regression-report=1", *workers)
    project.run("--regression-shard=2/2", "--regression-report=2")
    assert main(["report", "merge", "1", "2", "--out=all", "--check"]) == 0
    shutil.rmtree("cases/one")  # Now `two` is dealt to both shards, and `three` to neither.
    project.run("--regression-shard=2/2", "--regression-report=2")
    capsys.readouterr()
    assert main(["report", "merge", "1", "2", "--out=all", "--check", "--keep-last"]) == 1
    assert "shard 2/2 of the tests that shard 1/2 selected" in capsys.readouterr().out


# What Jenkins' junit-10.xsd allows inside each element that pytest writes.
JENKINS = {
    "testsuites": {"testsuite"},
    "testsuite": {"testsuite", "properties", "testcase", "system-out", "system-err"},
    "testcase": {"skipped", "error", "failure", "system-out", "system-err"},
}


@pytest.mark.parametrize("properties", [True, False])
def test_junit_has_the_warnings_and_can_be_kept_valid_for_jenkins(project, properties):
    project.case(text="[mlf]\nmax_workspace_bytes = 100000", stages=FIXED)
    project.tamper("fixed", "result.counters['cycles_per_sample'] = 1")
    warns = "--regression-history=history", "--regression-max-growth=1"
    settings = "-o", f"regression_junit_properties={properties}", "-o", "junit_logging=system-out"
    project.run("--junitxml=junit.xml", *warns, *settings, only=None).assert_outcomes(passed=2)
    elements = list(ElementTree.parse("junit.xml").iter())
    invalid = {
        child.tag
        for each in elements
        if each.tag in JENKINS
        for child in each
        if child.tag not in JENKINS[each.tag]
    }
    assert invalid == ({"properties"} if properties else set())
    assert "Growth was not checked" in (project.path / "junit.xml").read_text()
