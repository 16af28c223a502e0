"""The terminal table, results.json, JUnit properties and the job summary."""

import json
import re

import numpy as np
import pytest
from markdown_it import MarkdownIt

from regression.core.errors import DataError
from regression.report import store, terminal
from regression.report.junit import junit_properties
from tests.support.entries import comparison, failing, passing, write_report


def line_for(entry):
    return " ".join(terminal.table([entry])[1].split())


def test_the_table_has_snr_bit_true_status_instructions_and_ram():
    assert line_for(passing()) == (
        "kws-int8 passed golden ok 31.5 dB bit-true bit-true (emulated) 9.2 M 24.0 KiB 100%"
    )
    assert "FAILED golden ok 31.5 dB bit-true FAIL 41.2 dB (emulated)" in line_for(failing())


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        ({"emulated": None}, "bit-true (emulation unknown)"),
        ({"emulated": False}, "bit-true (real board)"),
        ({"status": "error"}, "bit-true ERROR (emulated)"),
        ({"failed_phases": ["budget"]}, "bit-true FAIL budget (emulated)"),
        ({"samples_total": 200}, "(emulated, 2 of 200 samples)"),
        ({"layers_compared": 1, "layers_total": 17, "outputs_only": True}, "(emulated, outputs only)"),
        ({"layers_compared": 3, "layers_total": 17}, "(emulated, 3 of 17 layers)"),
        ({"layers_paired": [12, 17]}, "(emulated, 12 of 17 layers paired)"),
        ({"caveat": "It runs in float."}, "(emulated, not known to be bit-true)"),
        ({"status": "skipped"}, "bit-true skipped"),
        ({"status": "deselected"}, "bit-true deselected"),
        ({"status": "not-applicable"}, "bit-true not applicable"),
    ],
)
def test_a_board_is_never_shown_as_more_than_it_was(stage, text):
    entry = passing()
    entry["stages"]["hardware"] |= stage
    assert text in line_for(entry)


def test_bit_true_needs_an_exact_comparison_of_every_output():
    entry = passing(comparisons=[comparison("fixed", "csim"), comparison("fixed", "csim", 50.0)])
    del entry["stages"]["hardware"]
    assert "passed ran ran 50.0 dB not run" in line_for(entry)


def test_a_wrong_layer_behind_equal_outputs_is_shown():
    assert "FAIL in a layer" in line_for(failing(comparisons=passing()["comparisons"]))


def test_cpu_nodes_are_listed_as_text_and_the_share_is_not_rounded_up():
    lines = terminal.table([passing(cpu_nodes=["a\x1b[2J\nb"], device_mac_share=0.99999)])
    assert lines[1].endswith("99.9% (1 CPU node)")
    assert lines[2] == r"CPU nodes of kws-int8: a\x1b[2J\nb"


def test_one_case_on_two_devices_names_them():
    lines = terminal.table([passing(), passing(device="qemu://mps2-an386")])
    assert lines[1].startswith("kws-int8 on qemu://mps2-an386")


def test_results_are_strict_json_that_reads_back(tmp_path):
    entry = passing("b\udcff", snr_db=np.float32("inf"), instructions=np.int64(7))
    entry["stages"]["csim"]["counters"]["cycles_per_sample"] = float("nan")
    results = write_report(tmp_path / "new folder", [entry, failing("a")])
    stored = json.loads((tmp_path / "new folder/results.json").read_text(), parse_constant=pytest.fail)
    assert stored == results == store.read(tmp_path / "new folder")
    assert [each["outcome"] for each in stored["cases"]] == ["failed", "passed"]
    assert stored["cases"][1]["comparisons"][1]["snr_db"] is None
    assert stored["cases"][1]["stages"]["csim"]["counters"] == {}


def test_a_full_disk_leaves_the_earlier_results(tmp_path, monkeypatch):
    earlier = write_report(tmp_path, [passing()])

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(DataError, match="No space left"):
        write_report(tmp_path, [failing()])
    assert store.read(tmp_path) == earlier
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index.html", "results.json", "summary.md"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"schema": 1, "cas', "is not JSON"),
        ("[]", "the top level"),
        ('{"schema": 2, "cases": []}', "has schema 2"),
        ('{"schema": 1, "cases": [{"case": "kws"}]}', "cases.0.platform"),
    ],
)
def test_other_files_are_not_taken_for_results(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(DataError, match=message):
        store.read(tmp_path)


def test_junit_properties_carry_the_metrics_under_unique_names():
    entry = failing()
    entry["comparisons"].append(comparison("float", "fixed", 12.0, output="z"))
    properties = junit_properties(entry)
    assert len(dict(properties)) == len(properties)
    assert set(properties) >= {
        ("fixed_vs_float.snr_db", 12.0),
        ("csim_vs_fixed.bit_true", True),
        ("hardware_vs_csim.mismatches", 3),
        ("hardware.emulated", True),
        ("hardware.instructions_per_sample", 9_200_000),
        ("hardware.cause", "ties rounded to even"),
    }


def test_names_stay_text_in_the_summary(tmp_path):
    name = "a|b <img src=x> **c** _d_ [e](f) `g` &amp; h_i"
    write_report(tmp_path, [passing(), failing(name, {"node": name}, cpu_nodes=[name])])
    tokens = MarkdownIt().enable("table").parse((tmp_path / "summary.md").read_text())
    texts = ["".join(part.content for part in token.children) for token in tokens if token.children]
    assert texts[0] == "NPU regression: 1 of 2 cases failed"
    assert f"{name}-int8: hardware first differs at {name}; cause: ties rounded to even" in texts
    assert texts.index(f"{name}-int8") < texts.index("kws-int8")
    assert f"CPU nodes of {name}-int8: {name}" in texts


def test_the_summary_fits_a_job_summary(tmp_path):
    entries = [
        failing(f"case{index}", divergences=[], failures=["x" * 5000], layers=[]) for index in range(300)
    ]
    write_report(tmp_path, entries)
    summary = (tmp_path / "summary.md").read_text()
    assert len(summary) < 100_000
    assert "250 more" in summary


@pytest.mark.parametrize(
    ("entries", "headline"), [([], "No case ran"), ([passing(outcome="skipped")], "None of 1 case passed")]
)
def test_a_run_that_checked_nothing_does_not_look_green(tmp_path, entries, headline):
    write_report(tmp_path, entries)
    assert f'<h1 class="absent">{headline}</h1>' in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_a_template_is_overridden_by_name(tmp_path):
    (tmp_path / "mine/report").mkdir(parents=True)
    (tmp_path / "mine/report/summary.md.j2").write_text("Ours: {{ headline }}")
    write_report(tmp_path, [passing()], templates=tmp_path / "mine")
    assert (tmp_path / "summary.md").read_text() == "Ours: 1 case passed"


def test_skips_are_folded_into_one_line_for_each_reason(tmp_path):
    skipped = [
        passing(f"zoo{n}", outcome="skipped", reason="MODELS is not set", stages={}) for n in range(32)
    ]
    skipped[0]["warnings"] = ["The case was skipped: MODELS is not set."]
    entries = [*skipped, passing("lab", outcome="skipped", reason="no board", stages={}), passing()]
    assert terminal.table(entries)[2:] == [
        "1 case skipped: no board (lab-int8)",
        "32 cases skipped: MODELS is not set (zoo0-int8, zoo1-int8, zoo10-int8 and 29 more)",
    ]
    write_report(tmp_path, entries)
    assert (tmp_path / "summary.md").read_text().count("MODELS is not set") == 1


def test_a_warning_is_in_the_terminal_the_page_and_the_summary(tmp_path):
    entries = [passing(name, warnings=["scores are wiped out"]) for name in "ab"]
    assert terminal.table(entries)[-1] == "warning: a-int8, b-int8: scores are wiped out"
    write_report(tmp_path, entries)
    for page in ("index.html", "summary.md"):
        text = (tmp_path / page).read_text(encoding="utf-8")
        assert "2 cases passed, 2 with warnings" in text
        assert "scores are wiped out" in text


@pytest.mark.parametrize(
    ("counters", "heading", "text"),
    [
        ({"cycles_per_sample": 1500}, "cycles", "1.5 k"),
        ({"NPU_Cycles": 1500}, "cycles", "1.5 k"),
        ({"instructions": 1500}, "instructions", "1.5 k"),
        ({"cycles_estimate": 1500}, "estimated cycles", "1.5 k"),
        ({"cycles_estimate": 9, "cycles_per_sample": 1500}, "cycles", "1.5 k"),
        (
            {"cycles_per_sample": 1500, "instructions_per_sample": 9},
            "per sample",
            "9 instructions, 1.5 k cycles",
        ),
    ],
)
def test_cycles_stand_under_their_own_heading(counters, heading, text):
    entry = passing()
    entry["stages"]["hardware"]["counters"] = counters
    columns = [re.split("  +", line)[6] for line in terminal.table([entry])]
    assert columns == [heading, text]
