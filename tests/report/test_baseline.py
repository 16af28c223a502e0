import pytest

from regression.report import terminal
from tests.support.entries import comparison, failing, passing, write_report


@pytest.fixture
def compared(tmp_path):
    """The second run overwrites its own baseline, as a developer's does."""

    def compare(before, after):
        write_report(tmp_path, before)
        return write_report(tmp_path, after, baseline=tmp_path)

    return compare


def brief(results):
    return [(each["kind"], each["text"], each["worse"]) for each in results["changes"]]


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ("passed", "failed", ["new failure"]),
        ("xfailed", "xpassed", ["new failure"]),
        (None, "error", ["new failure"]),
        ("failed", "error", []),
        ("failed", "passed", ["fixed"]),
        ("failed", "xfailed", ["drift"]),
        ("failed", "skipped", ["stopped running"]),
        (None, "passed", ["new"]),
        ("passed", None, ["absent"]),
        ("passed", "passed", []),
    ],
)
def test_changes_of_outcome(compared, before, after, kinds):
    results = compared(*([passing(outcome=each)] if each else [] for each in (before, after)))
    assert [change["kind"] for change in results["changes"]] == kinds


def test_drift_inside_the_limits_is_shown_worst_first(compared, tmp_path):
    after = passing(snr_db=30.0, instructions=4_600_000, memory={"workspace_bytes": 16016})
    after["comparisons"][2] = comparison("fixed", "csim", 60.0)
    assert brief(compared([passing()], [after])) == [
        ("drift", "fixed against float, y: 31.5 dB -> 30.0 dB (-1.5 dB)", True),
        ("drift", "csim against fixed, y: bit-true -> 60.0 dB", True),
        ("drift", "workspace_bytes: 16,000 -> 16,016 (+0.1%)", True),
        ("drift", "hardware instructions_per_sample: 9,200,000 -> 4,600,000 (-50%)", False),
    ]
    for page in ("index.html", "summary.md"):
        assert "(-1.5 dB)" in (tmp_path / page).read_text(encoding="utf-8")


def test_noise_between_machines_is_not_drift(compared):
    after = passing(snr_db=31.51)
    after["comparisons"][0] = comparison("golden", "float")
    after["stages"]["csim"]["seconds"] = 9.0
    assert terminal.changes(compared([passing()], [after])) == ["Nothing changed since the baseline."]


def test_a_stage_that_stopped_running_is_shown(compared):
    after = passing()
    after["stages"]["hardware"]["status"] = "skipped"
    assert brief(compared([passing()], [after])) == [("stopped running", "hardware: ran -> skipped", True)]


def test_the_cases_of_other_shards_are_counted_not_listed(compared):
    results = compared([passing(f"case{index}") for index in range(50)], [failing("case0")])
    assert [line.split() for line in terminal.changes(results)[1:]] == [
        ["new", "failure", "case0-int8", "passed", "->", "failed"],
        ["absent", "49", "cases", "listed", "in", "results.json"],
    ]
