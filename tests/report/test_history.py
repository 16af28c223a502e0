"""Runs over time: the history folder, what it tells of a case, and the limit on growth."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from regression.report import history, store, units
from tests.support.entries import failing, nights, passing, write_report
from tests.support.projects import network

RELEASED = Path(__file__).parents[1] / "released/written_by_0_1/results.json"
KEPT = "--regression-history=history"
LIMIT = "--regression-max-growth=5"


def texts(results):
    return [change["text"] for change in results["changes"]]


def test_each_case_is_held_to_its_own_latest_figures(tmp_path):
    no_board = passing("a")
    no_board["stages"]["hardware"]["status"] = "skipped"
    slow = passing("a", instructions=196_000_000, hashes={"model": "b" * 64})
    results = nights(tmp_path, [passing("a", hashes={"model": "a" * 64})], [no_board], [passing("b")], [slow])
    first = history.History(tmp_path / "history").runs[0]
    assert texts(results) == [
        "hardware instructions_per_sample: 9,200,000 -> 196,000,000 (21.3 times); "
        f"began somewhere in commits 11111111..44444444, after {units.run(first)}; "
        "changed: model hash aaaaaaaa -> bbbbbbbb",
        "passed -> absent",
    ]


def test_a_failure_says_on_which_run_and_commit_it_began_and_what_changed_then(tmp_path, capsys):
    broken = failing("kws", versions={"tvm": "0.28.0"})
    skipped = passing(outcome="skipped", versions={})
    nights(tmp_path, [passing()], [broken], [skipped], [broken | {"versions": {"tvm": "0.29.0"}}])
    pages = [(tmp_path / name).read_text(encoding="utf-8") for name in ("index.html", "summary.md")]
    for text in (capsys.readouterr().out, *pages):
        assert "Failing for 3 runs, since run 2 of " in text
        assert "commit 22222222; changed then: tvm 0.27.0 " in text


def wrong(stage="hardware", phase="compare", **more):
    entry = failing("kws", **more)
    entry["stages"][stage]["failed_phases"] = [phase]
    return entry


def unbuilt(**more):
    entry = passing(outcome="error", comparisons=[], memory={}, **more)
    for stage in entry["stages"].values():
        stage.update(status="error", counters={})
    return entry


def test_a_failure_of_another_kind_is_a_new_failure(tmp_path, capsys):
    results = nights(tmp_path, [passing()], [wrong(phase="budget")], [wrong()])
    assert texts(results) == ["now wrong results in hardware; before, an exceeded budget in hardware"]
    assert results["changes"][0]["kind"] == "new failure"
    assert "Failing for" not in capsys.readouterr().out
    nights(tmp_path, [wrong()], first=4)
    assert "Failing in this way for 2 runs, since run 3 of" in capsys.readouterr().out


def test_a_broken_build_in_between_does_not_make_an_old_failure_new(tmp_path):
    results = nights(tmp_path, [passing()], [wrong()], [unbuilt()], [wrong()])
    assert "new failure" not in [change["kind"] for change in results["changes"]]
    assert results["runs"][results["cases"][0]["history"]["since"]["run"]]["number"] == "2"


@pytest.mark.parametrize("after", [passing(instructions=20_000_000), passing(snr_db=20.0), wrong()])
def test_a_change_across_runs_that_measured_nothing_is_a_range_of_commits(tmp_path, after):
    newer = {"versions": {"tvm": "0.28.0"}}
    results = nights(tmp_path, [passing()], [unbuilt(**newer)], [unbuilt(**newer)], [after | newer])
    (text,) = [change["text"] for change in results["changes"] if change["worse"]]
    assert "began somewhere in commits 11111111..44444444, after run 1 of" in text
    assert text.endswith("changed: tvm 0.27.0 -> 0.28.0")


def test_a_lasting_failure_keeps_its_range_of_commits(tmp_path, capsys):
    nights(tmp_path, [passing()], [unbuilt()], [wrong()], [wrong()])
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("history:")]
    assert "UTC; it began somewhere in commits 11111111..33333333" in line


def test_a_change_to_the_case_or_its_model_is_named_even_if_no_figure_moved(project):
    project.case(stages=["fixed"])
    project.run(KEPT).assert_outcomes(passed=1)
    project.run(KEPT).stdout.fnmatch_lines(["Nothing changed since the baseline."])
    folder = project.case(stages=["fixed"], text="[tolerance.fixed]\nmin_snr_db = 20")
    project.run(KEPT).stdout.fnmatch_lines(["changed *the case's tolerance.fixed.min_snr_db unset -> 20"])
    model = network()
    model.doc_string = "retrained"
    onnx.save(model, folder / "model.onnx")
    result = project.run(KEPT)
    result.stdout.fnmatch_lines(["changed *no figure moved; changed: model hash *"])
    assert "Nothing" not in result.stdout.str() + (project.path / "reports/summary.md").read_text()


def test_a_change_to_a_kernel_is_named(project):
    text = '[kernels.second]\nsymbol = "mine"\nsources = ["mine.c"]'
    folder = project.case(stages=["fixed"], text=text)
    for source in ("int mine(void) { return 0; }", "int mine(void) { return 1; }"):
        (folder / "mine.c").write_text(source)
        result = project.run(KEPT)
    result.stdout.fnmatch_lines(["changed *kernel second hash *"])


def test_a_change_since_an_older_baseline_names_the_run_that_made_it(tmp_path):
    write_report(tmp_path / "release", [passing()])
    worse = passing(snr_db=20.0, versions={"tvm": "0.28.0"})
    runs = [passing()], [worse], [worse | {"versions": {"tvm": "0.29.0"}}]
    (text,) = texts(nights(tmp_path, *runs, options=["--baseline", str(tmp_path / "release")]))
    assert "(-11.5 dB); began on run 2 of" in text
    assert text.endswith("commit 22222222; changed: tvm 0.27.0 -> 0.28.0")


@pytest.mark.parametrize(
    ("outcomes", "flaky"), [("pfpf", True), ("fpsfp", True), ("ppffp", False), ("pfpf" + "p" * 9, False)]
)
def test_a_case_that_passes_and_fails_by_turns_is_marked(tmp_path, outcomes, flaky):
    names = {"p": "passed", "f": "failed", "s": "skipped"}
    (entry,) = nights(tmp_path, *([passing(outcome=names[each])] for each in outcomes))["cases"]
    assert entry["history"]["flaky"] is flaky
    assert ("by turns" in (tmp_path / "summary.md").read_text()) is flaky


@pytest.mark.parametrize(
    ("kinds", "flaky"), [("fnfnf", False), ("nfpf", False), ("psps", False), ("fnnpnnfnnnnnnp", True)]
)
def test_a_night_without_the_board_is_no_turn(tmp_path, kinds, flaky):
    """The board fails, passes, is not there, or is not there in a strict run."""
    night = {"f": failing("kws"), "p": passing(), "n": passing(), "s": passing(outcome="failed")}
    night["f"]["stages"]["hardware"]["failed_phases"] = ["compare"]
    night["n"]["stages"]["hardware"]["status"] = "skipped"
    night["s"]["stages"]["hardware"] |= {"status": "skipped", "failed_phases": ["run"]}
    (entry,) = nights(tmp_path, *([night[kind]] for kind in kinds))["cases"]
    assert entry["history"]["flaky"] is flaky


def test_a_crash_that_named_no_device_stays_in_its_cases_history(tmp_path):
    crashed = passing(outcome="error", device=None, stages={})
    (entry,) = nights(tmp_path, [passing()], [crashed], [crashed], [passing()])["cases"]
    assert entry["history"]["outcomes"] == ["passed", "error", "error", "passed"]


def test_reruns_of_one_case_push_out_only_its_own_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "RUNS_PER_CASE", 3)
    nights(tmp_path, [passing("rare")], *[[passing()]] * 5)
    assert [run["number"] for run in history.History(tmp_path / "history").runs] == ["1", "4", "5", "6"]


def test_the_oldest_runs_go_at_the_size_limit_and_a_users_files_stay(tmp_path, monkeypatch):
    folder = tmp_path / "history"
    nights(tmp_path, [passing()])
    monkeypatch.setattr(history, "MAX_BYTES", 2.5 * next(folder.iterdir()).stat().st_size)
    shutil.copy(RELEASED, folder / "release.json")
    nights(tmp_path, *[[passing()]] * 3, first=2)
    assert {run.get("number") for run in history.History(folder).runs} == {None, "3", "4"}


def test_released_results_open_whole_in_a_history(tmp_path):
    (tmp_path / "history/old").mkdir(parents=True)
    shutil.copy(RELEASED, tmp_path / "history/old")
    cases = json.loads(RELEASED.read_bytes())["cases"]
    results = nights(tmp_path, cases)
    assert results["changes"] == results["warnings"] == []
    assert [each["history"]["outcomes"] for each in results["cases"]] == [
        [each["outcome"]] * 2 for each in cases
    ]


def test_what_a_kill_or_a_broken_cache_leaves_costs_one_run_at_most(tmp_path):
    nights(tmp_path, [passing()], [passing()])
    damaged, _ = sorted((tmp_path / "history").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:200])
    (partial := tmp_path / "history/.run-1.json.1.partial").write_text("{")
    os.utime(partial, (0, 0))
    results = nights(tmp_path, [passing()])
    assert len(results["cases"][0]["history"]["runs"]) == 2
    assert damaged.name in results["warnings"][0]
    assert not partial.exists()


def test_writers_at_the_same_time_lose_no_run(tmp_path):
    def shard(name):
        for _ in range(5):
            history.History(tmp_path).add([store.assemble([passing(name)])])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shard, "abcd"))
    kept = history.History(tmp_path)
    assert (len(kept.runs), kept.warnings) == (20, [])


@pytest.fixture
def costing(project):
    """Makes `fixed` report cycles, of which the layer "second" takes the given number."""
    project.case(stages=["fixed"])

    def cost(second):
        layers = {"hidden": {"cycles": 100}, "wide": {"cycles": second}, "y": {"cycles": 100}}
        total = f"result.counters['cycles_per_sample'] = {200 + second}"
        project.tamper("fixed", f"{total}; result.layer_counters = {layers}")

    return cost


def test_growth_fails_names_its_layer_and_is_not_washed_out_by_a_retry(project, costing):
    git = ["git", "-C", project.path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "first", "--allow-empty"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:8]
    costing(800)
    project.run(KEPT, LIMIT, "--regression-strict").assert_outcomes(passed=1)
    assert "Growth was not checked" in project.entry()["warnings"][0]
    costing(850)
    project.run(KEPT, LIMIT).assert_outcomes(passed=1)
    costing(21_850)
    for _ in range(2):
        result = project.run(KEPT, LIMIT, "--junitxml=junit.xml")
        assert result.ret == 1
        result.stdout.fnmatch_lines(
            [
                f"*grew from 1,050 to 22,050 (21 times) since*{commit}.",
                "*grew: 'second' 850 to 21,850 (25.7 times).",
            ]
        )
        assert project.entry()["outcome"] == "failed"
        assert "<failure" in (project.path / "junit.xml").read_text()
    project.run(KEPT).assert_outcomes(passed=1)
    project.run(KEPT, LIMIT).assert_outcomes(passed=1)


@pytest.mark.parametrize("limit", [("RUNS_PER_CASE", 2), ("MAX_BYTES", 1)])
def test_the_baseline_of_a_failing_case_outlasts_pruning(project, costing, monkeypatch, limit):
    monkeypatch.setattr(history, *limit)
    costing(800)
    project.run(KEPT, LIMIT).assert_outcomes(passed=1)
    costing(4800)
    for _ in range(4):
        project.run(KEPT, LIMIT).assert_outcomes(failed=1)
        assert "'second' 800 to 4,800" in (project.path / "reports/summary.md").read_text()
    assert len(list((project.path / "history").iterdir())) <= 3


def test_a_slowdown_within_the_limits_names_its_layers(project, costing):
    for cycles in (800, 900):
        costing(cycles)
        project.run(KEPT).assert_outcomes(passed=1)
    assert "layers that grew: 'second' 800 to 900" in (project.path / "reports/summary.md").read_text()


def test_growth_that_could_not_be_checked_is_said(project, costing):
    project.run(KEPT, LIMIT).assert_outcomes(passed=1)
    assert "no stage of this case reported" in project.entry()["warnings"][0]
    costing(800)
    project.run(KEPT).assert_outcomes(passed=1)
    project.tamper("fixed", "result.counters.update(RAM_Bytes=5, cycles_per_sample=-7)")
    project.run(KEPT, LIMIT).assert_outcomes(passed=1)
    assert "for fixed cycles_per_sample, which this run no longer" in project.entry()["warnings"][1]
    project.tamper("fixed", "result.counters['RAM_Bytes'] = 6")
    project.run(KEPT, LIMIT).assert_outcomes(failed=1)


def test_mending_a_run_that_failed_cheaply_is_no_growth(project, costing):
    costing(800)
    project.run(KEPT).assert_outcomes(passed=1)
    project.tamper("fixed", "result.counters['cycles_per_sample'] = 9; result.fixed['y'] *= 0")
    project.run(KEPT, LIMIT).assert_outcomes(failed=1)
    costing(800)
    project.run(KEPT, LIMIT).assert_outcomes(passed=1)


@pytest.mark.slow
def test_growth_fails_under_workers_and_past_an_expected_failure(project, costing):
    costing(800)
    project.case(text='[tolerance.fixed]\nmin_snr_db = 99\n[[xfail]]\nreason = "noisy"', stages=["fixed"])
    project.run().assert_outcomes(xfailed=1)
    costing(900)
    result = project.run("-n1", "--regression-baseline=reports", LIMIT)
    result.assert_outcomes(failed=1)
    assert result.ret == 1


def test_growth_of_the_archives_memory_fails_too(project):
    project.case(stages=["csim"])
    project.run(only="test_mlf").assert_outcomes(passed=1)
    results = store.read(project.path / "reports")
    results["cases"][0]["memory"]["constants_bytes"] //= 2
    store.save(project.path / "old", results)
    project.run("--regression-baseline=old", LIMIT, only="test_mlf").assert_outcomes(failed=1)
    assert "constants_bytes grew" in project.failures()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([LIMIT], "nothing to compare with"),
        ([KEPT, "--regression-max-growth=nan"], "is not a percentage"),
        (["--regression-history=conftest.py"], "is a file"),
    ],
)
def test_bad_options_are_refused(project, arguments, message):
    result = project.run(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_a_night_without_the_board_does_not_fix_its_failure(tmp_path):
    no_board = passing()
    no_board["stages"]["hardware"]["status"] = "skipped"
    results = nights(tmp_path, [passing()], [wrong()], [no_board])
    assert [change["kind"] for change in results["changes"]] == ["stopped running"]
    results = nights(tmp_path, [wrong()], first=4)
    assert "began on run 2 of" in texts(results)[0]
