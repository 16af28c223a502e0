"""Options that several commands take mean the same in each."""

import numpy as np
import pytest

from regression.cli import main


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        (["calibration_method=mse"], 0),
        (["calibration_method=msee"], 2),
        (["force_float=[first]"], 2),
        (["tolerance.fixed.min_snr_db=1O"], 2),
        (["tolerance.fixed.min_snr_db=99", "tolerance.fixed.min_cosine=0.5"], 1),
    ],
)
def test_set_takes_toml_or_plain_text(project, settings, status):
    case = project.case(stages=["float", "fixed"])
    assert main(["check", str(case), *(f"--set={line}" for line in settings)]) == status


@pytest.mark.parametrize(("limit", "count"), [("3", 3), ("fixed=4", 4), ("all", 6)])
def test_dump_save_counts_samples_as_check_does(project, limit, count):
    assert main(["dump", "save", str(project.case()), "--out", "dump.npz", "--samples", limit]) == 0
    assert len(np.load("dump.npz")["y"]) == count


def test_dump_save_does_not_put_the_emulator_in_place_of_the_board(project, monkeypatch, capsys):
    monkeypatch.setenv("REGRESSION_DEVICE", "nowhere://board")
    assert main(["dump", "save", str(project.case()), "--out", "dump.npz", "--stage", "hardware"]) == 2
    assert "nowhere" in capsys.readouterr().err


def test_a_projects_limits_for_a_platform_hold_beside_the_cases_own(project):
    project.write("pyproject.toml", "[tool.regression.platform.int8.tolerance.fixed]\nmin_snr_db = 99")
    case = project.case(text="platform.int8.tolerance.fixed.min_cosine = 0.5", stages=["float", "fixed"])
    assert main(["check", str(case)]) == 1
