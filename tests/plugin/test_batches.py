"""Samples pass through the stages in batches, and no result depends on their size."""

import numpy as np
import pytest
from onnx import helper

from regression.cli import main
from regression.verdict import running
from tests.support.projects import SAMPLES, assemble

UPDATE = "--regression-update"
STAGES = ["float", "fixed", "csim"]
ONE_SAMPLE_A_BATCH = 1


def timeless(entry):
    for stage in entry["stages"].values():
        del stage["seconds"]
        stage["counters"].pop("seconds_per_sample", None)
    return entry


def accumulator():
    nodes = [helper.make_node("Add", ["x", "h"], ["y"], name="sum")]
    return assemble(nodes, {"x": [1, 4], "h": [1, 4]}, {"y": [1, 4]})


@pytest.mark.parametrize(
    ("model", "text"),
    [(None, 'labels = "labels.npy"\n[samples]\nhardware = "all"'), (accumulator(), '[state]\nh = "y"')],
    ids=["samples", "sequence"],
)
def test_the_entry_and_the_golden_are_those_of_one_batch(project, monkeypatch, model, text):
    folder = project.case(text=f"layer_samples = 2\n{text}", model=model, golden=True)
    np.save(folder / "labels.npy", np.arange(SAMPLES) % 3)
    golden, found = folder / "golden/int8.npz", []
    for size in (running.BATCH_BYTES, ONE_SAMPLE_A_BATCH):
        monkeypatch.setattr(running, "BATCH_BYTES", size)
        golden.unlink(missing_ok=True)
        project.run(UPDATE).assert_outcomes(passed=1)
        found.append((timeless(project.entry()), golden.read_bytes()))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "fault",
    [
        'result.fixed["y"][late] ^= 1',
        "result = as_floats(result, late, np.nan)",
        "result = as_floats(result, late, 0.3)",
    ],
)
def test_a_fault_in_a_later_batch_reads_as_it_does_in_one(project, monkeypatch, fault):
    project.case(text="layer_samples = 2", stages=STAGES)
    project.hooks(f"""
        def as_floats(result, rows, error):
            steps = np.where(rows, error, 0.01).astype("f")[:, None, None]
            values = result.floats["y"] + steps * np.float32(result.quantization["y"].scale)
            return regression.Result(floats={{"y": values}}, backend=result.backend)

        @pytest.hookimpl(wrapper=True)
        def pytest_regression_infer(stage, model, inputs):
            result = yield
            if stage == "csim":
                late = (inputs["x"] == np.load(model.resolve("inputs.npz"))["x"][4]).all(axis=(1, 2))
                {fault}
            return result
    """)
    texts = []
    for size in (running.BATCH_BYTES, ONE_SAMPLE_A_BATCH):
        monkeypatch.setattr(running, "BATCH_BYTES", size)
        project.run().assert_outcomes(failed=1)
        texts.append(project.failures())
    assert "sample 4" in texts[0]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("text", ["", '[state]\nh = "y"'], ids=["samples", "sequence"])
def test_the_layers_of_all_samples_are_dumped_a_few_at_a_time(project, monkeypatch, text):
    monkeypatch.setattr(running, "_DUMPED_ELEMENTS", 1)
    project.case(text=f'layer_samples = "all"\n{text}', model=accumulator() if text else None, stages=STAGES)
    if not text:
        late = '(inputs["x"] == np.load(model.resolve("inputs.npz"))["x"][5]).all(axis=(1, 2))'
        fault = f'assert len(inputs["x"]) == 2; result.fixed["wide"][{late}] ^= 1'
        project.tamper("csim", f"if dump_level: {fault}")
    assert project.run().ret == (not text)
    assert text or "tensor 'wide'" in project.failures()
    assert text or project.entry()["divergences"][0]["sample"] == 5


@pytest.mark.parametrize("recorded", [3, 4])
def test_a_recording_is_read_in_batches_and_all_its_layers_are_compared(project, monkeypatch, recorded):
    folder = project.case(stages=STAGES)
    path = folder / "device.npz"
    assert main(["dump", "save", str(folder), f"--samples={recorded}", f"--out={path}"]) == 0
    tensors = dict(np.load(path))
    tensors["wide"][-1] ^= 1
    np.savez(path, **tensors)
    project.case(
        text='layer_samples = "all"\nbackends.csim = { use = "dump", path = "device.npz" }', stages=STAGES
    )
    monkeypatch.setattr(running, "BATCH_BYTES", ONE_SAMPLE_A_BATCH)
    monkeypatch.setattr(running, "_DUMPED_ELEMENTS", 1)
    project.run().assert_outcomes(failed=1)
    assert project.entry()["stages"]["csim"]["samples"] == recorded
    assert f"tensor 'wide': on the first {recorded} samples" in project.failures()


def test_csim_runs_the_samples_that_a_recording_of_hardware_has(project):
    folder = project.case(stages=STAGES)
    path = folder / "device.npz"
    assert main(["dump", "save", str(folder), "--samples=4", "--dump-level=0", f"--out={path}"]) == 0
    text = 'samples.csim = 4\nbackends.hardware = { use = "dump", path = "device.npz" }'
    project.case(text=text, stages=["float", "csim", "hardware"])
    project.hooks("""
        from regression.core.errors import NotApplicableError

        def pytest_regression_infer(stage):
            if stage == "fixed":
                raise NotApplicableError("this toolchain has only a simulator")
    """)
    project.run().assert_outcomes(passed=1)
    assert project.entry()["stages"]["hardware"]["samples"] == 4
    assert "were compared" not in str(project.entry()["warnings"])


@pytest.mark.parametrize("hook", ["", "def pytest_regression_infer(stage): return None"])
@pytest.mark.parametrize("text", ["", "layer_samples = 2"])
def test_fixed_runs_each_sample_once_with_or_without_a_hook(project, monkeypatch, hook, text):
    from regression.graph.ops.execute import Execution

    counts, run = [], Execution.run
    monkeypatch.setattr(Execution, "run", lambda self, batch: counts.append(batch.count) or run(self, batch))
    project.case(text=text, stages=["fixed"])
    project.hooks(hook)
    project.run().assert_outcomes(passed=1)
    assert sum(counts) == SAMPLES


def test_a_budget_on_a_hooks_total_is_held_over_all_samples(project, monkeypatch):
    monkeypatch.setattr(running, "BATCH_BYTES", ONE_SAMPLE_A_BATCH)
    project.case(text="budgets.csim.microjoules = 15", stages=["csim"])
    project.hooks("""
        def pytest_regression_infer(stage, model, inputs, dump_level):
            if stage == "csim":
                used = {"microjoules": 10 * len(inputs["x"])}
                return regression.Result(fixed=model.execute(inputs, dump_level), counters=used)
    """)
    project.run().assert_outcomes(failed=1)
    assert project.entry()["stages"]["csim"]["counters"]["microjoules"] == 10 * SAMPLES


def test_a_hook_is_asked_for_the_outputs_of_all_samples_and_the_layers_of_the_first(project):
    project.case(stages=["csim"])
    project.hooks("""
        def pytest_regression_infer(stage, model, inputs, dump_level):
            if stage == "csim":
                with open("calls.txt", "a") as log:
                    print(dump_level, len(inputs["x"]), file=log)
                return regression.Result(fixed=model.execute(inputs, dump_level))
    """)
    project.run().assert_outcomes(passed=1)
    assert (project.path / "calls.txt").read_text().splitlines() == [f"0 {SAMPLES}", "2 2"]
