"""`regression tune` on small models whose weak layer is known."""

import re
import time
import tomllib

import numpy as np
import onnx
import pytest

from regression.cli import main
from tests.support.onnx_text import normal, parse

HOST = ["float", "fixed"]
LAYERS = 6


def network(weak=3, loudness=100):
    """Rotations, which keep noise as it is. The weak layer has a loud channel, which the next mutes."""
    weights = {f"w{n}": np.linalg.qr(normal(8, 8, seed=n))[0].astype(np.float32) for n in range(LAYERS)}
    weights[f"w{weak}"][:, 0] *= loudness
    weights[f"w{weak + 1}"][0] /= loudness
    names = ["x", *(f"t{n}" for n in range(1, LAYERS)), "y"]
    nodes = " ".join(f"[layer{n}] {names[n + 1]} = MatMul({names[n]},w{n})" for n in range(LAYERS))
    return parse(f"(float[1,8] x) => (float[1,8] y) {{{nodes}}}", **weights)


@pytest.fixture
def tune(project, capsys):
    class Tuner:
        def case(self, text, *, stages=HOST, model=None, **keys):
            self.folder = project.case(text=text, model=model or network(), stages=stages, **keys)
            np.savez(self.folder / "inputs.npz", x=normal(40, 1, 8))
            self.file = self.folder / "case.toml"

        def __call__(self, *flags):
            capsys.readouterr()
            status = main(["tune", str(self.folder), *flags])
            self.printed = "".join(capsys.readouterr())
            return status

        @property
        def written(self):
            return tomllib.loads(self.file.read_text("utf-8"))

    return Tuner()


def test_a_red_case_turns_green_on_every_stage(project, tune):
    tune.case("# why 25\n[tolerance.fixed]\nmin_snr_db = 25  # agreed with the customer\n", stages=None)
    before = tune.file.read_text()
    project.run("--regression-stages=float,fixed").assert_outcomes(failed=1)
    assert tune("--write") == 0
    assert sorted(tune.written["force_int16"]) == ["layer3", "layer4"]
    assert set(before.splitlines()) <= set(tune.file.read_text().splitlines())
    # Its 64 weights and 8 results take a byte more each.
    assert re.search(r"widen layer3 +[\d.]+ dB \([-+][\d.]+\) +\+\d+ +\+8\n", tune.printed)
    assert re.search(r"instructions_per_sample [\d,]+ \(\+", tune.printed)
    assert "On the 20 samples that the search did not use" in tune.printed
    project.run().assert_outcomes(passed=1)
    tuned = tune.file.read_bytes()
    assert tune("--write") == 0
    assert "meets its limits as it is" in tune.printed
    assert tune.file.read_bytes() == tuned


def test_the_same_trials_give_the_same_answer_and_nothing_is_written_unasked(tune):
    tune.case("tolerance.fixed.min_snr_db = 25")
    before = tune.file.read_bytes()
    answers = [(tune(), re.sub(r".* s so far\)\n", "", tune.printed)) for _ in range(2)]
    assert answers[0] == answers[1]
    assert answers[0][0] == 0
    assert tune.file.read_bytes() == before


def test_what_is_free_comes_first(tune):
    text = "(float[1,8] x) => (float[1,8] y) {a = MatMul(x,w) y = Tanh(a)}"
    tune.case('calibration = "noisy.npz"', model=parse(text, w=np.eye(8, dtype=np.float32)))
    noisy = normal(5000, 1, 8, seed=1)
    noisy[0, 0, 0] = 500
    np.savez(tune.folder / "noisy.npz", x=noisy)
    assert tune("--write") == 0
    assert tune.written["calibration_method"] == "percentile"
    assert "force_int16" not in tune.written


def test_needless_nodes_are_narrowed_again(tune):
    listed = 'force_int16 = [\n  "layer0",\n  "layer3",  # loud\n  "layer4",\n]\n'
    tune.case(f"{listed}tolerance.fixed.min_snr_db = 25")
    assert tune("--write") == 0
    assert tune.written["force_int16"] == ["layer3", "layer4"]
    assert "# loud" in tune.file.read_text()


def test_an_impossible_limit_stays_and_the_best_is_given(tune):
    tune.case("tolerance.fixed.min_snr_db = 150")
    assert tune("--write") == 1
    assert re.search(r"Nothing in \d+ trials meets the limits. These settings are the best", tune.printed)
    assert len(tune.written["force_int16"]) == LAYERS
    assert tune.written["tolerance"] == {"fixed": {"min_snr_db": 150}}


def test_a_budget_is_a_limit_too(tune):
    tune.case("tolerance.fixed.min_snr_db = 25\nmlf.max_constants_bytes = 10", stages=[*HOST, "csim"])
    assert tune() == 1
    assert "within the budgets" in tune.printed


def test_a_task_is_tuned_by_its_measure(project, tune):
    tune.case('task = "embedding"\ntolerance.fixed.metrics.agreement.min = 0.998')
    assert tune("--write") == 0
    assert "layer3" in tune.written["force_int16"]
    assert re.search(r"Step, on 20 samples +SNR +agreement", tune.printed)
    project.run().assert_outcomes(passed=1)


def test_settings_that_fail_on_the_other_samples_are_turned_down(project, tune):
    """With one sample far outside the calibration, the search may or may not see it."""
    for loud in range(4):
        tune.case('calibration = "quiet.npz"\ntolerance.fixed.min_snr_db = 25')
        inputs = normal(4, 1, 8)
        inputs[loud] *= 2.5 * np.abs(normal(40, 1, 8)).max() / np.abs(inputs[loud]).max()
        np.savez(tune.folder / "quiet.npz", x=normal(40, 1, 8))
        np.savez(tune.folder / "inputs.npz", x=inputs)
        assert tune("--write") == 0
        assert "layer0" in tune.written["force_int16"]
        assert main(["check", str(tune.folder)]) == 0


def test_each_platform_gets_its_own_settings(project, tune):
    tune.case('platforms = ["radix16", "int8"]\ntolerance.fixed.min_snr_db = 25')
    assert tune("--platform", "int8", "--write") == 0
    assert "force_int16" not in tune.written
    assert list(tune.written["platform"]) == ["int8"]
    project.run().assert_outcomes(passed=2)
    assert tune("--platform", "radix8", "--write") == 0
    assert tune.written["platforms"] == ["radix16", "int8", "radix8"]
    project.run("--regression-strict").assert_outcomes(passed=3)


def test_a_chip_is_not_changed_through_its_base(tune):
    tune.case('platforms = ["int8", "mine"]\ntolerance.fixed.min_snr_db = 25\n[chips.mine]\nbase = "int8"')
    assert tune("--platform", "int8") == 0
    assert "weight_rounding" not in tune.printed


def test_a_tuned_case_gets_a_new_golden_and_loses_its_xfail(project, tune):
    tune.case("tolerance.fixed.min_snr_db = 20", model=network(loudness=1), golden=True)
    project.run("--regression-update").assert_outcomes(passed=1)
    stricter = tune.file.read_text().replace("= 20", "= 45")
    tune.file.write_text(stricter + '\n[[xfail]]\nreason = "too coarse"\nstage = "fixed"\n')
    assert tune("--write") == 0
    assert "[[xfail]] expects" in tune.printed
    assert "--regression-update" in tune.printed
    tune.file.write_text(re.sub(r"\[\[xfail]]\n.*\n.*\n", "", tune.file.read_text()))
    project.run().assert_outcomes(failed=1)
    project.run("--regression-update", "--regression-accept").assert_outcomes(passed=1)
    project.run("--regression-recalibrate").assert_outcomes(passed=1)


BROKEN_CSIM = """
    def pytest_regression_infer(stage):
        if stage == "csim":
            raise regression.DeviceError("the chip has no such kernel")
"""


def test_an_xfail_for_the_loss_does_not_excuse_what_the_settings_break(project, tune):
    tune.case('tolerance.fixed.min_snr_db = 25\n[[xfail]]\nreason = "too coarse"', stages=[*HOST, "csim"])
    project.hooks(BROKEN_CSIM)
    assert tune() == 1
    assert "the run of every stage fails" in tune.printed


def test_nodes_are_taken_out_of_a_file_only_with_proof(project, tune):
    text = 'force_int16 = ["layer0", "layer3", "layer4"]\ntolerance.fixed.min_snr_db = 25'
    tune.case(text, stages=[*HOST, "csim"])
    project.hooks(BROKEN_CSIM)
    assert tune("--write") == 1
    assert tune.written["force_int16"] == ["layer0", "layer3", "layer4"]


def test_a_platform_must_apply_the_keys_in_its_table(project):
    project.case(text='platforms = ["tosa"]\nplatform.tosa.force_int16 = ["first"]', stages=["float"])
    project.run().assert_outcomes(failed=1)
    assert "Nothing applies `force_int16`" in project.failures()


def test_nodes_that_cannot_be_widened_leave_the_others(tune):
    """Products of 16-bit weights and 16-bit inputs overflow this accumulator."""
    tune.case("tolerance.fixed.min_snr_db = 25\nchips.int8.accumulator_bits = 20")
    assert tune() == 1
    assert re.search(r"widen 6 nodes failed: .* overflows its 20-bit accumulator", tune.printed)


def test_a_sequence_is_searched_on_its_start(tune):
    model = network()
    model.graph.input.append(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT, [1, 8]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("next", onnx.TensorProto.FLOAT, [1, 8]))
    model.graph.node.append(onnx.helper.make_node("Max", ["h", "y"], ["next"]))
    tune.case('state.h = "next"\ntolerance.fixed.min_snr_db = 25', model=model)
    assert tune("--write") == 0
    assert main(["check", str(tune.folder)]) == 0


def test_a_trial_that_hangs_ends_with_the_time(project, tune):
    tune.case("tolerance.fixed.min_snr_db = 25")
    project.hooks("""
        import time
        def pytest_regression_infer(model):
            if model.force_int16:
                time.sleep(600)
    """)
    start = time.monotonic()
    assert tune("--seconds", "4") == 1
    assert time.monotonic() - start < 300
    assert "Give more --seconds" in tune.printed


def test_a_file_keeps_its_line_ends_and_inline_tables(tune):
    tune.case('platforms = ["int8", "radix16"]\nplatform = { int8 = { tolerance.fixed.min_snr_db = 25 } }\n')
    tune.file.write_bytes(tune.file.read_bytes().replace(b"\n", b"\r\n"))
    assert tune("--write") == 0
    assert "layer3" in tune.written["platform"]["int8"]["force_int16"]
    assert b"\n" not in tune.file.read_bytes().replace(b"\r\n", b"")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seconds", "0"], "no time limit"),
        (["--seconds", "nan"], "no time limit"),
        (["--platform", "int9"], "Did you mean 'int8'"),
        (["--write", "--set", "tolerance.fixed.min_snr_db=1"], "Put `tolerance` in that file"),
        (["--set", 'stages=["float"]'], "no limit to tune for"),
        (["--set", 'force_int16=["layer9"]'], "no node 'layer9'"),
        (["--inputs", "absent.npz"], "absent.npz"),
    ],
)
def test_bad_input_is_named(tune, flags, message):
    tune.case("")
    assert tune(*flags) == 2
    assert message in tune.printed


def test_a_bare_model_has_no_file_to_write(tune, capsys):
    tune.case("")
    assert main(["tune", str(tune.folder / "model.onnx")]) == 0
    assert main(["tune", str(tune.folder / "model.onnx"), "--write"]) == 2
    assert "needs a case file" in capsys.readouterr().err


ADAPTER = """
    import numpy as np, onnx
    {declarations}

    def build(job):
        return {{"counters": {{"cycles": 100 + 50 * len(job.force_float)}}}}

    def fixed(job, samples):
        graph = onnx.load(job.model).graph
        weights = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer]
        for sample in samples:
            values = sample["x"]
            for node, matrix in zip(graph.node, weights):
                values = values @ matrix
                if node.output[0] not in job.force_float:
                    step = np.abs(values).max() / job.options.get("levels", 7)
                    values = np.rint(values / step) * step
            yield [values]
"""
CHIP = (
    'platforms = ["mine"]\n[chips.mine]\ntoolchain = "adapter.py"  # ours\n[tolerance.fixed]\nmin_snr_db = 30'
)


def test_an_adapter_declares_its_choices(project, tune):
    tune.case(CHIP)
    declarations = 'FORCES = ["force_float"]; CHOICES = [{"options": {"levels": n}} for n in ("x", 127, 3)]'
    project.write("cases/net/adapter.py", ADAPTER.format(declarations=declarations))
    assert tune("--write") == 0
    assert tune.written["chips"]["mine"] == {"toolchain": "adapter.py", "options": {"levels": 127}}
    assert tune.written["force_float"] == ["layer3"]
    assert re.search(r"widen layer3 .* \+50\n", tune.printed)
    assert 'options.levels = "x" failed' in tune.printed
    project.run().assert_outcomes(passed=1)


def test_a_layer_that_is_over_the_budget_gives_way_to_another(project, tune):
    """Either of two layers is enough. The one that gains more also costs more."""
    tune.case(f"{CHIP}\n[budgets.fixed]\ncycles = 500")
    adapter = """
        import onnxruntime
        FORCES = ["force_float"]

        def build(job):
            return {"counters": {"cycles": 900 if "t2" in job.force_float else 100}}

        def fixed(job, samples):
            error = 0.025 * ("t2" not in job.force_float) + 0.015 * ("t5" not in job.force_float)
            for sample in samples:
                yield [onnxruntime.InferenceSession(job.model).run(None, sample)[0] * (1 + error)]
    """
    project.write("cases/net/adapter.py", adapter)
    assert tune("--write") == 0
    assert tune.written["force_float"] == ["layer4"]


def test_a_choice_that_the_chip_computes_wrongly_is_given_up(project, tune):
    tune.case(CHIP.replace("30", "5").replace("# ours", "\noptions.levels = 1"), stages=[*HOST, "csim"])
    declarations = 'CHOICES = [{"options": {"levels": n}} for n in (9000, 8000)]'
    csim = """
    def csim(job, samples):
        for (values,) in fixed(job, samples):
            yield [values + (job.options["levels"] == 9000)]
    """
    project.write("cases/net/adapter.py", ADAPTER.format(declarations=declarations) + csim)
    assert tune("--write") == 0
    assert tune.written["chips"]["mine"]["options"] == {"levels": 8000}


def test_an_adapter_that_declares_none_is_not_tuned_or_forced(project, tune):
    tune.case(CHIP)
    project.write("cases/net/adapter.py", ADAPTER.format(declarations=""))
    assert tune() == 1
    assert "offers no setting to try" in tune.printed
    assert tune("--set", 'force_float=["layer3"]') == 2
    assert "mine cannot apply `force_float`" in tune.printed
