"""`regression mutate` and edge samples."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import regression
from regression import cli
from regression.campaigns.mutate import campaign, expectations
from regression.campaigns.mutate.surroundings import MISTAKES
from regression.diagnose.causes import Cause
from regression.graph import ops, store
from regression.toolchains.builtin.codegen import faults
from regression.verdict import edges
from regression.verdict.cases import Case
from tests.support import graphs

MLP = Path(__file__).parents[3] / "fixtures" / "digits_mlp"
STATE = ("state-not-reset", "state-not-kept")


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    """A small network in which each fault can occur, as a saved integer graph with samples."""
    b = graphs.Builder()
    x = b.conv(b.input(1, 4, 5, 5), 8, pads=graphs.SAME, clamp=[-1.0, 1.5])
    pooled = b.pool("average_pool", x, (3, 3), pads=graphs.SAME)
    joined = b.concat(1, pooled, b.input(1, 8, 5, 5))
    b.table(joined, ["Tanh", graphs.X])
    b.table(joined, ["Sigmoid", graphs.X])
    small = b.conv(b.input(1, 3, 8, 8), 6, groups=3, strides=[2, 2], dilations=[2, 2], pads=[1, 1, 2, 2])
    b.resize(small, (2, 3), (7, 7))
    graph, inputs = graphs.lowered(b.graph(), count=16)
    # Codes from the whole range saturate sums and pairs of products.
    random = np.random.default_rng(0)
    inputs = {name: random.integers(-128, 128, codes.shape, codes.dtype) for name, codes in inputs.items()}
    path = tmp_path_factory.mktemp("mutants") / "graph.npz"
    store.save(graph, path)
    return Case("every-kind", model=path, inputs=inputs, stages=["fixed", "csim"])


def test_each_fault_is_caught_at_its_node_and_named(every_kind):
    trials = campaign.run(every_kind, "int8", nodes=2)
    caught = [each for each in trials if each.outcome == "caught"]
    assert [each for each in trials if each.outcome == "missed"] == []
    # The graph rounds doubly already, and has no state.
    assert {*faults.FAULTS, *MISTAKES} - {each.fault for each in caught} == {"rounding-double", *STATE}
    assert [each for each in caught if each.found_node != each.node] == []
    assert {each.naming for each in caught} == {"right", "listed"}
    assert all(each.fault.startswith("rounding") for each in caught if each.naming == "listed")


def test_lost_state_is_caught_and_named(tmp_path):
    case = str(MLP.parents[1] / "cases" / "digits_stream")
    options = ["--fault", "state-not-kept", "--outputs-only", "--json", str(tmp_path / "trials.json")]
    assert cli.main(["mutate", case, *options]) == 0
    (trial,) = json.loads((tmp_path / "trials.json").read_text())
    assert (trial["outcome"], trial["cause"]) == ("caught", Cause.STATE_NOT_KEPT)


def test_float32_rounding_is_not_injected_where_it_only_rounds_ties_to_even():
    b = graphs.Builder()
    b.dense(b.input(1, 8), 4)
    graph = graphs.lowered(b.graph())[0]
    [node] = graph.nodes
    shifting = replace(node, arrays={**node.arrays, "multiplier": np.full(4, 1 << 30, np.int32)})
    assert faults.FAULTS["rounding-float32"](node, graph)
    assert faults.FAULTS["rounding-float32"](shifting, graph) is None


def test_every_expected_cause_has_a_fault_and_some_faults_have_no_cause():
    assert set(MISTAKES) < set(expectations.CAUSES) < {*faults.FAULTS, *MISTAKES}


@pytest.mark.parametrize(
    ("fault", "cause", "fitting", "naming"),
    [
        ("missing-bias", Cause.MISSING_BIAS, [Cause.MISSING_BIAS], "right"),
        ("missing-bias", Cause.UNKNOWN, [], "unnamed"),
        ("missing-bias", Cause.ONE_CHANNEL, [], "unnamed"),
        ("missing-bias", Cause.MISSING_CLAMP, [Cause.MISSING_CLAMP], "wrong"),
        ("rounding-single-up", "one or the other", [Cause.TIES_UP, Cause.FLOAT32], "listed"),
        ("stuck-bit", Cause.UNKNOWN, [], "right"),
        ("stuck-bit", Cause.POWER_OF_TWO, [Cause.POWER_OF_TWO], "wrong"),
    ],
)
def test_how_a_diagnosis_is_scored(fault, cause, fitting, naming):
    assert expectations.naming(fault, {"cause": cause, "causes": fitting}) == naming


def case_file(folder, extra="", fixture=MLP):
    paths = "".join(
        f"{key} = {json.dumps(str(fixture / name))}\n"
        for key, name in (("model", "model.onnx"), ("inputs", "inputs.npz"))
    )
    (folder / "case.toml").write_text(paths + extra)
    return str(folder)


@pytest.mark.parametrize(
    ("tolerance", "outcome", "status"), [("", "caught", 0), ("[tolerance.csim]\nmax_steps = 1", "missed", 1)]
)
def test_a_loose_tolerance_misses_truncation(tolerance, outcome, status, tmp_path, capsys):
    options = ["--fault", "rounding-truncate", "--nodes", "1", "--json", str(tmp_path / "trials.json")]
    assert cli.main(["mutate", case_file(tmp_path, tolerance), *options]) == status
    (trial,) = json.loads((tmp_path / "trials.json").read_text())
    assert (trial["node"], trial["outcome"]) == ("dense3", outcome)
    assert ("rounding-truncate at 'dense3'" in capsys.readouterr().out) == (outcome == "missed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "fault"),
    [
        ('budgets.csim.cycles = 1\n[[xfail]]\nreason = "slow"', "missing-bias"),
        ("tolerance.csim.max_steps = 100000", "output-decoded"),
    ],
)
def test_a_fault_that_leaves_the_case_green_is_missed(extra, fault, tmp_path):
    case = case_file(tmp_path, extra, MLP.with_name("digits_cnn"))
    assert cli.main(["mutate", case, "--fault", fault, "--nodes", "1"]) == 1


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ("", ["--fault", "missing-bais"], "Did you mean 'missing-bias'?"),
        ("", ["--fault", "concat-copy"], "None of these faults can occur"),
        ("", ["--nodes", "0"], "is no count"),
        ('stages = ["float", "fixed"]', [], "Add it to `stages`"),
    ],
)
def test_bad_input(extra, options, message, tmp_path, capsys):
    assert cli.main(["mutate", case_file(tmp_path, extra), *options]) == 2
    assert message in capsys.readouterr().err


def test_edge_samples_reach_what_the_first_real_ones_do_not():
    inputs = dict(np.load(MLP / "inputs.npz"))
    model = regression.load(MLP / "model.onnx", calibration=inputs)
    generated = edges.generate(model, inputs, 8)
    np.testing.assert_equal(generated, edges.generate(model, inputs, 8))
    (codes,) = model.quantize_inputs(generated).values()
    assert (len(codes), codes.min(), codes.max()) == (8, -128, 127)

    def reached(samples):
        """For each node: whether it saturates, and whether the direction of its ties shows."""
        graph, tensors = model.graph, model.run("fixed", samples, 2).fixed
        for node in graph.nodes:
            (right,), operands = (tensors[name] for name in node.outputs), [tensors[node.inputs[0]]]
            yield (right == 127).any()
            yield (
                ops.run_integer(ops.with_rounding(node, graph, "single_even"), graph, operands)[0] != right
            ).any()

    assert all(reached(generated))
    assert not all(reached({name: values[:8] for name, values in inputs.items()}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlperf_kws", "mlperf_resnet8", "mlperf_vww", "mlperf_ad"])
def test_the_mlperf_tiny_matrix(name, shared_models):
    case = Case(name, model=shared_models / name / "model.onnx", inputs=shared_models / name / "inputs.npz")
    active = [each for each in campaign.run(case, "int8", nodes=2) if each.outcome != "dormant"]
    assert [each for each in active if each.found_node != each.node or each.naming == "wrong"] == []
    known = [each.naming for each in active if each.fault in expectations.CAUSES]
    assert known.count("right") + known.count("listed") >= 0.9 * len(known) > 20
