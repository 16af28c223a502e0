"""What holds for every diagnosis: what it reads, what it loads, and that no clock changes it."""

import itertools
import subprocess
import sys
import time

import numpy as np
import pytest

import regression
from regression.core.trace import Trace, take
from regression.diagnose import explainers
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Explanation
from regression.diagnose.evidence import Mismatch
from regression.diagnose.pipeline import explain
from tests.support.faulty_device import CONV, DENSE, POOL, Device


class Reversed(Device):
    def pytest_regression_infer(self, stage, model, inputs, dump_level):
        inputs = {"x0": inputs["x0"][:, :, ::-1]}
        return super().pytest_regression_infer(stage, model, inputs, dump_level)


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        (Device({CONV: "single_up"}), Cause.TIES_UP),
        (Device({DENSE: "wrap"}, shows=()), Cause.ACCUMULATOR_WRAP),
        (Reversed(shows=()), Cause.INPUT_REVERSED),
    ],
)
def test_a_slow_machine_gives_the_same_answer(diagnose, monkeypatch, device, cause):
    usual = diagnose(device)
    assert cause in usual.divergences[0]["causes"]
    hours = itertools.count(step=3600)
    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: next(hours))
    assert diagnose(device) == usual


class Endless:
    """A million samples, which can only be sliced."""

    def __init__(self, cycle):
        self.cycle, self.read = cycle, 0

    def __len__(self):
        return 1_000_000

    def __getitem__(self, rows):
        numbers = np.arange(*rows.indices(len(self)))
        self.read += len(numbers)
        return self.cycle[numbers % len(self.cycle)]


def late_batch(network, device):
    """The diagnosis of a batch in the middle of the samples, and how many samples it read."""
    model, start = regression.load(network[0], plugins=[device]), 500_000
    samples = {"x0": Endless(network[1]["x0"])}
    batch = take(samples, range(start, start + 8))
    traces = [Trace(batch, model.run(stage, batch), start) for stage in ("fixed", "hardware")]
    return explain(model, Mismatch("fixed", "hardware", *traces, start, samples)), samples["x0"].read


def test_a_late_batch_of_a_large_set_is_diagnosed_from_a_few_samples(network):
    found, read = late_batch(network, Device({CONV: "single_up"}))
    first = found.divergences[0]
    assert (first["node"], Cause.TIES_UP in first["causes"]) == (CONV, True)
    assert 499_999 <= first["sample"] < 500_008
    assert read < 1000


def test_an_explainer_is_one_function_in_a_list(diagnose, monkeypatch):
    def all_ones(inquiry, divergences):
        for divergence in divergences:
            if np.all(divergence.tensor.actual == 1):
                yield divergence, Explanation.of(Cause.PACKED, "every code is 1")

    monkeypatch.setattr(explainers, "EXPLAINERS", [*explainers.EXPLAINERS, all_ones])
    found = diagnose(Device({CONV: "no bias", POOL: np.ones_like}))
    assert [(each["node"], each["cause"]) for each in found.divergences] == [
        (CONV, Cause.MISSING_BIAS),
        (POOL, Cause.PACKED),
    ]


def test_the_table_of_layers_loads_none_of_the_search():
    script = "import sys, regression.diagnose.layers; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    ours = {name for name in loaded.stdout.split() if name.startswith("regression.diagnose.")}
    assert ours == {"regression.diagnose.layers", "regression.diagnose.spans"}
