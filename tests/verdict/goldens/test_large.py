"""Outputs that a golden does not keep whole, and what a refresh tells its reviewer."""

import numpy as np
import pytest
from onnx import helper

from regression import Quantization
from regression.compare import Rule, Values
from regression.verdict import goldens
from tests.support.projects import assemble

TWO = ["float", "fixed"]
UPDATE = "--regression-update"
ONE_STEP = "[tolerance.golden]\nmax_steps = 1"
WIDTH = 80_000


def record(values):
    return goldens.Output.record([values], len(values.stored))


def wide_case(project, text=""):
    weights = np.cos(np.arange(4 * WIDTH, dtype=np.float32) ** 1.1).reshape(4, WIDTH)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = assemble(nodes, {"x": [1, 4]}, {"y": [1, WIDTH]}, {"w": weights})
    return project.case(text=text, model=model, golden=True, stages=TWO)


def shift(project, steps):
    """One element that the golden does not keep, towards zero."""
    element = 'result.fixed["y"][3, 0, 1]'
    project.tamper("fixed", f"{element} += -{steps} if {element} > 0 else {steps}")


def test_a_golden_is_kept_whole_for_a_limit_on_each_element(project):
    wide_case(project, ONE_STEP)
    assert project.run(UPDATE).ret == 0
    for steps, status in ((1, 0), (2, 1)):
        shift(project, steps)
        assert project.run("--regression-strict").ret == status


def test_a_golden_from_before_the_limit_fails_on_a_change_that_it_cannot_decide(project):
    wide_case(project)
    assert project.run(UPDATE).ret == 0
    wide_case(project, f"{ONE_STEP}\n[tolerance.float]\natol = 0.01")
    assert project.run("--regression-strict").ret == 0
    project.tamper("float", 'result.floats["y"][0, 0, 1] += 0.001')
    assert project.run().ret == 0
    assert "too little to decide atol = 0.01" in project.entry()["warnings"][0]
    shift(project, 100)
    assert project.run().ret == 1
    shift(project, 2)
    assert project.run().ret == 1
    assert "too little of it to decide max_steps = 1" in project.entry()["failures"][0]
    project.hooks("")
    assert project.run(UPDATE).ret == 0
    shift(project, 2)
    assert project.run().ret == 1


@pytest.mark.parametrize("share", [1e-5, 1e-3, 0.05, 1])
def test_errors_within_the_limit_never_fail_wherever_they_lie(share):
    random, scale = np.random.default_rng(0), Quantization(0.1)
    codes = random.integers(-100, 100, (3, 160_003)).astype(np.int8)
    recorded = record(Values(codes, None, scale))
    for start in range(0, 160_000, 16_000):
        scattered = codes + (random.random(codes.shape) < share).astype(np.int8)
        clustered = codes.copy()
        clustered[:, ::-1][:, start : start + int(share * 160_000)] += 1
        assert all(
            recorded.check([Values(each, None, scale)], Rule(max_steps=1)) for each in (scattered, clustered)
        )


@pytest.mark.parametrize("large", [False, True])
def test_a_refresh_lists_the_samples_whose_decisions_flipped(project, large):
    text = "[tolerance.fixed]\nmin_snr_db = -20"
    wide_case(project, text) if large else project.case(text=text, golden=True, stages=TWO)
    force = 'result.fixed["y"][4] = -100; result.fixed["y"][4, 0, {}] = 100'
    project.tamper("fixed", force.format(0))
    assert project.run(UPDATE).ret == 0
    project.tamper("fixed", force.format(2))
    result = project.run(UPDATE, "--regression-dry-run")
    assert project.entry()["golden"]["flipped"] == ["fixed: sample 4: class 0 -> 2"]
    result.stdout.fnmatch_lines(["Decisions that flipped in net on int8:", "- fixed: sample 4: class 0 -> 2"])
    assert "sample 4" in (project.path / "reports/goldens.md").read_text()


def test_a_cases_name_stays_text_in_the_review(project):
    project.case("<img src=x>\x1b[2J[a](b)|*c*&lt_d_", golden=True, stages=TWO)
    assert project.run(UPDATE).ret == 0
    review = (project.path / "reports/goldens.md").read_text()
    assert r"| &lt;img src=x>\\x1b\[2J\[a\](b)\|\*c\*&amp;lt_d\_ |" in review


def test_a_golden_with_fewer_samples_than_the_run_says_so(project):
    project.case(golden=True, stages=TWO)
    assert project.run(UPDATE, "--regression-samples=2", "--regression-accept").ret == 0
    assert project.run().ret == 0
    assert "holds only 2 of the 6 samples" in project.entry()["warnings"][0]
    assert project.run("--regression-strict").ret == 1
