"""Each fault gets its node and its name, and a fault with no name gets none."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import regression
from regression.compare import Rule
from regression.diagnose import causes
from regression.diagnose.causes import Cause
from regression.diagnose.divergence import Divergence, WrongTensor
from regression.diagnose.explainers import patterns
from regression.graph import ops, store
from regression.layouts import pack, unpack
from tests.support import graphs
from tests.support.faulty_device import CONCAT, CONV, DENSE, DEPTHWISE, FLAT, HEAD, POOL, Device, explain

ROUNDING = causes.ROUNDING


def named(diagnosis):
    return [(each["node"], each["cause"]) for each in diagnosis.divergences]


def changed(where, by=3):
    def fault(codes):
        codes[where] ^= by
        return codes

    return fault


def late(codes):
    return np.concatenate([np.zeros_like(codes[:1]), codes[:-1]])


ARITHMETIC = [
    (DEPTHWISE, "truncate", ROUNDING["truncate"]),
    (DENSE, "toward_zero", ROUNDING["toward_zero"]),
    (DEPTHWISE, "zero padding", Cause.ZERO_PADDING),
    (CONV, "zero padding", Cause.ZERO_PADDING),
    (DENSE, "wrap", Cause.ACCUMULATOR_WRAP),
    (CONV, "raw wrap", Cause.ACCUMULATOR_WRAP),
    (DENSE, "saturate", Cause.ACCUMULATOR_SATURATION),
    (CONV, "pairs", Cause.PAIR_SATURATION),
    (CONV, "no clamp", Cause.MISSING_CLAMP),
    (CONV, "no bias", Cause.MISSING_BIAS),
    (CONV, "scales by column", Cause.WRONG_AXIS),
    (DEPTHWISE, "first scale", Cause.PER_TENSOR),
    (POOL, "divisor", Cause.POOL_DIVISOR),
    (CONCAT, "copy", Cause.CONCAT_COPY),
    (CONV, "shift", Cause.POWER_OF_TWO),
]


@pytest.mark.parametrize(("node", "fault", "cause"), ARITHMETIC)
def test_arithmetic_is_named_at_its_node(diagnose, node, fault, cause):
    found = diagnose(Device({node: fault}))
    assert named(found) == [(node, cause)]
    assert "7 of 7 layers compared." in found.lines


@pytest.mark.parametrize(("node", "fault", "cause"), ARITHMETIC[::3])
def test_arithmetic_is_found_from_the_outputs_alone(diagnose, node, fault, cause):
    found = diagnose(Device({node: fault}, shows=()))
    assert named(found) == [(node, cause)]
    assert "2 of 7 layers compared: hardware gave no inner tensors." in found.lines


def test_a_fault_in_every_convolution_is_found_from_the_outputs_alone(diagnose):
    device = Device({CONV: "zero padding", DEPTHWISE: "zero padding"}, shows=())
    assert named(diagnose(device)) == [(CONV, Cause.ZERO_PADDING)]


@pytest.mark.parametrize("rule", ["single_up", "truncate"])
def test_a_pool_that_divides_exactly_is_named_for_its_rounding(network, tmp_path, rule):
    graph = store.load(network[0])
    pooled = replace(graph.tensors[POOL], quantization=graph.tensors[CONV].quantization)
    graph = replace(graph, tensors={**graph.tensors, POOL: pooled})
    nodes = tuple(ops.with_rounding(node, graph, "double") for node in graph.nodes)
    store.save(replace(graph, nodes=nodes), tmp_path / "graph.npz")
    model = regression.load(tmp_path / "graph.npz", plugins=[Device({POOL: f"exact division and {rule}"})])
    [found] = explain(model, network[1]).divergences
    assert (found["node"], ROUNDING[rule] in found["causes"]) == (POOL, True)


def test_a_node_that_only_renames_an_output_is_not_blamed_for_it(tmp_path):
    b = graphs.Builder()
    b.reshape(b.dense(b.input(1, 8), 12), 1, 12)
    graph, inputs = graphs.lowered(b.graph())
    store.save(graph, tmp_path / "graph.npz")
    model = regression.load(tmp_path / "graph.npz", plugins=[Device({"dense1": "bias twice"}, shows=())])
    found = explain(model, inputs)
    assert named(found) == [("dense1", Cause.UNKNOWN)]
    assert "may be in any" not in "".join(found.lines)


def blocked(codes):
    return codes.reshape(-1, 2, 4, 64).transpose(0, 1, 3, 2)


def misread(codes):
    return [unpack(pack(each, "1W16C8B"), "4W4C8B", each.shape, trailing=True) for each in codes]


def border(codes):
    codes[..., 0, :] ^= 1
    codes[..., -1] ^= 2
    return codes


@pytest.mark.parametrize(
    ("node", "fault", "cause"),
    [
        (CONV, lambda codes: codes.transpose(0, 1, 3, 4, 2), Cause.TRANSPOSED),
        (CONV, lambda codes: codes.reshape(-1, 8, 8, 8).transpose(0, 3, 1, 2), Cause.TRANSPOSED),
        (FLAT, lambda codes: codes.reshape(-1, 16, 8, 8).transpose(0, 3, 2, 1), Cause.TRANSPOSED),
        (DEPTHWISE, blocked, Cause.PACKED),
        (DEPTHWISE, misread, Cause.PACKED),
        (DEPTHWISE, lambda codes: codes.view("<i4").byteswap().view("i1"), Cause.PACKED),
        (
            DEPTHWISE,
            lambda codes: np.pad(codes.reshape(-1, 64, 8), [(0, 0), (0, 0), (0, 8)])[:, :32],
            Cause.PACKED,
        ),
        (DENSE, lambda codes: codes ^ -128, Cause.PACKED),
        (DENSE, lambda codes: codes >> 1, Cause.POWER_OF_TWO),
        (FLAT, lambda codes: (codes.astype(int) * 4).clip(-128, 127), Cause.POWER_OF_TWO),
        (POOL, late, Cause.STALE),
        (DENSE, lambda codes: codes[[0] * len(codes)], Cause.STALE),
        (DEPTHWISE, border, Cause.BORDERS),
        (DEPTHWISE, changed(np.s_[:, :, 5]), Cause.ONE_CHANNEL),
        (CONV, "one weight", Cause.ONE_CHANNEL),
        (DENSE, changed(np.s_[..., 5]), Cause.ONE_CHANNEL),
        (DEPTHWISE, changed(np.s_[:, :, 6:]), Cause.TAIL),
        (FLAT, changed(np.s_[..., -5:]), Cause.TAIL),
        (DENSE, changed(np.s_[..., -3:]), Cause.TAIL),
    ],
)
def test_patterns_are_recognised(diagnose, node, fault, cause):
    assert named(diagnose(Device({node: fault}))) == [(node, cause)]


@pytest.mark.parametrize(
    ("node", "fault", "pattern"),
    [
        (CONV, "bias twice", "in both directions"),
        (CONV, "coarse multiplier", "too low"),
        (DENSE, "coarse multiplier", "step"),
        (DEPTHWISE, changed(np.s_[:, 0, 2, 3, 4]), "only at [0, 2, 3, 4]"),
        (DENSE, changed(np.s_[:1, 0, -1]), "only in channel 11; in 1 of 8 samples"),
        (DEPTHWISE, changed(np.s_[:], 16), "only bit 4 differs"),
        (DEPTHWISE, lambda codes: codes[:, :, ::-1], "the right values in another order"),
        (DEPTHWISE, lambda codes: codes // 3, "errors of up to"),
        (DENSE, np.zeros_like, "every wrong value is 0"),
        (CONV, lambda codes: np.full_like(codes, -128), "every wrong value is -128"),
    ],
)
def test_other_faults_are_unknown_and_described(diagnose, node, fault, pattern):
    found = diagnose(Device({node: fault}))
    assert named(found) == [(node, Cause.UNKNOWN)]
    assert pattern in found.divergences[0]["pattern"]


def test_an_unknown_fault_stays_unknown_from_the_outputs_alone(diagnose):
    found = diagnose(Device({CONV: "bias twice"}, shows=()))
    assert named(found) == [(f"x0 to {DENSE}", "unknown"), (f"x0 to {HEAD}", "unknown")]
    assert found.divergences[0]["suspects"] == ["x0", CONV, DEPTHWISE, POOL, "concat4", FLAT, DENSE]
    assert "First diverging node" not in "".join(found.lines)


def test_rules_that_no_sample_tells_apart_are_all_stated(diagnose):
    [found] = diagnose(Device({DEPTHWISE: "single_even"})).divergences
    assert {ROUNDING[rule] for rule in ("single_even", "single_up")} <= set(found["causes"])
    assert found["cause"].startswith("single rounding")
    assert "no sample tells these apart" in found["pattern"]
    assert "platform_toml" in found


def test_a_fault_is_named_in_a_node_that_also_rounds_otherwise(diagnose):
    [found] = diagnose(Device({CONV: "no bias and truncate"})).divergences
    assert found["cause"] == Cause.MISSING_BIAS
    assert "also rounds otherwise (truncation" in found["pattern"]


def test_a_kernel_that_calls_roundf_is_not_taken_for_an_integer_rule(diagnose):
    [found] = diagnose(Device({CONV: "roundf"})).divergences
    assert ROUNDING["float32"] in found["causes"]


def test_two_independent_faults_both_show_in_graph_order(diagnose):
    found = diagnose(Device({DENSE: "wrap", CONV: "no bias"}))
    assert named(found) == [(CONV, Cause.MISSING_BIAS), (DENSE, Cause.ACCUMULATOR_WRAP)]
    assert [each["first"] for each in found.divergences] == [True, False]
    assert found.lines[0].startswith(f"First diverging node: '{CONV}'")


def test_nodes_within_the_tolerance_give_way_to_one_beyond_it(diagnose):
    device = Device({DEPTHWISE: "truncate", DENSE: "wrap"})
    assert named(diagnose(device, rule=Rule(max_steps=1))) == [(DENSE, Cause.ACCUMULATOR_WRAP)]


@pytest.mark.parametrize("shows", [None, ()])
def test_swapped_outputs(diagnose, shows):
    def swap(values):
        values[DENSE], values[HEAD] = values[HEAD], values[DENSE]

    assert named(diagnose(Device(edit=swap, shows=shows))) == [
        (DENSE, Cause.SWAPPED),
        (HEAD, Cause.SWAPPED),
    ]


def test_results_that_change_between_runs(diagnose):
    random = np.random.default_rng(0)
    device = Device({POOL: lambda codes: codes ^ (random.random(codes.shape) < 0.1)})
    assert named(diagnose(device)) == [(POOL, Cause.UNSTABLE)]


def test_a_failure_that_never_comes_back(diagnose):
    runs = itertools.count()
    device = Device({DENSE: lambda codes: codes ^ (next(runs) == 0)})
    assert named(diagnose(device)) == [(f"x0 to {DENSE}", Cause.UNSTABLE)]


def test_a_buffer_that_keeps_the_last_result_from_run_to_run_is_stale(diagnose):
    kept = [np.zeros((1, 1, 12), np.int8)]

    def stale(codes):
        shifted, kept[0] = np.concatenate([kept[0], codes[:-1]]), codes[-1:]
        return shifted

    assert named(diagnose(Device({DENSE: stale}))) == [(DENSE, Cause.STALE)]


def test_a_tensor_that_is_wrong_only_in_the_dump_does_not_blame_its_readers(diagnose):
    def edit(values):
        values[CONV] = values[CONV] ^ 5

    assert named(diagnose(Device(edit=edit))) == [(CONV, Cause.UNKNOWN)]


def test_a_dump_with_channels_last_is_transposed_everywhere(diagnose):
    def edit(values):
        values.update({name: np.moveaxis(each, 2, -1) for name, each in values.items() if each.ndim == 5})

    assert {cause for _, cause in named(diagnose(Device(edit=edit)))} == {Cause.TRANSPOSED}


def test_a_partial_dump_narrows_the_search(diagnose):
    found = diagnose(Device({DEPTHWISE: "no bias"}, shows=[CONV, FLAT]))
    assert named(found) == [(DEPTHWISE, Cause.MISSING_BIAS)]
    assert found.divergences[0]["tensor"] == FLAT
    assert "4 of 7 layers compared." in found.lines
    found = diagnose(Device({DEPTHWISE: "bias twice"}, shows=[CONV, FLAT]))
    assert f"any of the 4 nodes from '{DEPTHWISE}' to '{FLAT}'" in "\n".join(found.lines)


def test_a_dump_of_real_values_serves_as_well_as_codes(diagnose):
    assert named(diagnose(Device({DEPTHWISE: "truncate"}, floats=True))) == [
        (DEPTHWISE, ROUNDING["truncate"])
    ]


def test_real_values_at_half_their_size(diagnose):
    class Halved(Device):
        def pytest_regression_infer(self, stage, model, inputs, dump_level):
            if result := super().pytest_regression_infer(stage, model, inputs, dump_level):
                result.floats[HEAD] = result.floats[HEAD] / 2
            return result

    assert named(diagnose(Halved(floats=True))) == [(HEAD, Cause.POWER_OF_TWO)]


def test_right_values_in_the_wrong_type_get_no_cause(diagnose):
    def edit(values):
        values.update({name: each.tolist() for name, each in values.items()})

    first = diagnose(Device(edit=edit)).divergences[0]
    assert (first["cause"], first["pattern"]) == (Cause.UNKNOWN, "its values are int64, not int8")


def recognised(expected, actual):
    found = patterns.recognise(Divergence(WrongTensor("y", expected, actual)), [])
    return list(found.causes) if found else []


def test_a_blank_buffer_is_not_taken_for_a_layout_full_of_padding():
    codes = np.random.default_rng(0).integers(1, 30000, (2, 1, 96), np.int16)
    assert recognised(codes, np.zeros_like(codes)) == []


def test_a_large_tensor_is_recognised_too():
    codes = np.random.default_rng(0).integers(-60, 60, (1, 1, 6, 80, 80), np.int8)
    padded = np.pad(np.moveaxis(codes, 2, -1), [(0, 0)] * 4 + [(0, 2)]).ravel()[: codes.size]
    for actual, cause in ((codes * 2, [Cause.POWER_OF_TWO]), (padded, [Cause.PACKED]), (codes + 1, [])):
        assert recognised(codes, actual.reshape(codes.shape)) == cause


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda real: real / 2, [Cause.POWER_OF_TWO]),
        (lambda real: real * 0.55, []),
        (lambda real: np.roll(real, 1, axis=0), [Cause.STALE]),
        (lambda real: real.transpose(0, 2, 1).reshape(real.shape), [Cause.TRANSPOSED]),
        (lambda real: real[:, ::-1], []),
    ],
)
def test_patterns_show_through_quantisation_noise_against_a_float_reference(fault, cause):
    real = np.random.default_rng(0).normal(size=(3, 4, 5))
    assert recognised(real, fault(np.rint(real * 32) / 32)) == cause


def test_a_fault_on_one_late_sample_is_found_there(diagnose, network):
    class Selective(Device):
        def pytest_regression_infer(self, stage, model, inputs, dump_level):
            hit = [np.array_equal(each, network[1]["x0"][6]) for each in inputs["x0"]]
            self.faults = {POOL: changed(hit)}
            return super().pytest_regression_infer(stage, model, inputs, dump_level)

    [found] = diagnose(Selective()).divergences
    assert (found["node"], found["sample"]) == (POOL, 6)


def test_a_wrong_reference_takes_the_blame(diagnose):
    found = diagnose(Device(), Device({CONV: "no bias"}, stage="fixed"))
    assert [(each["stage"], each["cause"]) for each in found.divergences] == [("fixed", Cause.MISSING_BIAS)]


def test_a_fault_that_both_stages_share_is_left_out(diagnose):
    plugins = Device({CONV: "no bias", DENSE: "wrap"}), Device({CONV: "no bias"}, stage="csim")
    assert named(diagnose(*plugins, reference="csim")) == [(DENSE, Cause.ACCUMULATOR_WRAP)]


def test_a_device_that_cannot_run_again_is_diagnosed_from_its_outputs(diagnose):
    class Fragile(Device):
        def pytest_regression_infer(self, stage, model, inputs, dump_level):
            if stage == "hardware" and dump_level:
                raise OSError("the cable came out")
            return super().pytest_regression_infer(stage, model, inputs, dump_level)

    found = diagnose(Fragile({DENSE: late}))
    assert named(found) == [(f"x0 to {DENSE}", Cause.STALE)]
    assert "hardware could not run again: OSError: the cable came out" in found.lines


def test_the_heat_map_shows_where_the_errors_are(diagnose):
    [found] = diagnose(Device({DEPTHWISE: "zero padding"})).divergences
    cells = np.array(found["heat_map"])
    assert found["heat_map_axes"] == ["row", "column"]
    assert (cells.shape, cells[1:-1, 1:-1].max(), cells[0].min() > 0) == ((8, 8), 0, True)
    [found] = diagnose(Device({FLAT: changed(np.s_[..., -5:])})).divergences
    assert np.array(found["heat_map"]).any(axis=0).tolist() == [False] * 31 + [True]
