"""Generated PyTorch programs, and ExecuTorch on them."""

import json

import pytest

from regression import frontends
from regression.campaigns.sweep import models
from regression.campaigns.sweep.steering import Steering
from regression.cli import main

pytestmark = pytest.mark.toolchain("executorch")


def test_pytorch_gives_each_operator_the_shape_of_its_recipe(tmp_path):
    for operator in models.operators("pt2"):
        recipe = Steering(models.select(["pt2"], [operator]), 0, {}).next()
        made = models.make(recipe)
        outputs = frontends.describe(made.save(tmp_path)).outputs
        assert outputs[0].shape == made.values[-1].shape, recipe.operators


@pytest.mark.parametrize("platform", ["executorch-xnnpack", "executorch-tosa"])
def test_a_sweep_runs_on_executorch(tmp_path, platform):
    options = ["--count", "1", "--jobs", "1", "--operators", "Gemm", "--report", str(tmp_path)]
    assert main(["sweep", "--platform", platform, *options]) == 0
    outcomes = json.loads((tmp_path / "sweep.json").read_text())["operators"]["Gemm"]["outcomes"]
    assert outcomes["close"] == sum(outcomes.values()) > 0
