"""`csim` of the Ethos-U platforms, on the real Vela's files and against TFLite Micro."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

for needed in ("ai_edge_litert", "tflite_micro", "ethosu.vela"):
    pytest.importorskip(needed)

import regression  # noqa: E402
from regression import RegressionError  # noqa: E402
from regression.cli import main  # noqa: E402
from tests.support.tflite import FileBuilder, run_litert, run_micro  # noqa: E402
from tests.toolchains.ethosu import models  # noqa: E402

U55, U65 = "Ethos_U55_High_End_Embedded", "Ethos_U65_High_End"
SYSTEMS = {
    "ethos-u55-32": {"system_config": U55, "memory_mode": "Shared_Sram"},
    "ethos-u55-64": {"system_config": U55, "memory_mode": "Sram_Only"},
    "ethos-u55-128": {},
    "ethos-u55-256": {"optimise": "Size"},
    "ethos-u65-256": {"system_config": U65, "memory_mode": "Shared_Sram"},
    "ethos-u65-512": {"system_config": U65, "memory_mode": "Dedicated_Sram", "arena_cache_size": 16384},
}
QUICK = ("ethos-u55-32", "ethos-u65-512")
EVERY_NPU = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SYSTEMS]


def load(path, base="ethos-u55-128", state=None, **options):
    return regression.load(
        path, platform="npu", chips={"npu": {"base": base, "options": options}}, state=state
    )


def assert_outputs(model, result, expected):
    for name in model.outputs.names:
        np.testing.assert_array_equal(result.fixed[name], expected[name], err_msg=name, strict=True)


def check(folder, file, text):
    file.save(folder / "model.tflite")
    np.savez(folder / "inputs.npz", **file.samples(3))
    (folder / "case.toml").write_text(
        f'model = "model.tflite"\ninputs = "inputs.npz"\ngolden = false\n{text}'
    )
    status = main(["check", str(folder), "--report", str(folder / "report")])
    (entry,) = json.loads((folder / "report" / "results.json").read_text())["cases"]
    return status, entry


@pytest.mark.parametrize("npu", EVERY_NPU)
@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("make", [models.windows, models.elementwise])
def test_every_operation_equals_tflite_micro(tmp_path, make, dtype, npu):
    file = make(dtype)
    path, samples = file.save(tmp_path / "model.tflite"), file.samples(3)
    model = load(path, npu, **SYSTEMS[npu])
    assert model.build.counters["vela_cpu_operators"] == 0
    assert_outputs(model, model.run("csim", samples), run_micro(path, samples))


def test_unsigned_models_equal_litert(tmp_path):
    file = models.windows("uint8")
    path, samples = file.save(tmp_path / "model.tflite"), file.samples(2)
    model = load(path)
    assert_outputs(model, model.run("csim", samples), run_litert(path, samples))


@pytest.mark.parametrize("npu", EVERY_NPU)
def test_layers_that_are_computed_in_stripes_equal_tflite_micro(tmp_path, npu):
    file = models.chain("int8")
    path, samples = file.save(tmp_path / "model.tflite"), file.samples(2)
    model = load(path, npu, **SYSTEMS[npu] | {"optimise": "Size"})
    if npu != "ethos-u65-512":  # There the arena is in DRAM.
        assert model.build.counters["vela_sram_bytes"] < 48 * 32 * 32, "Vela kept a layer whole"
    result, expected = model.run("csim", samples, dump_level=2), run_micro(path, samples)
    np.testing.assert_equal(result.fixed, expected)


@pytest.mark.slow
@pytest.mark.parametrize("npu", SYSTEMS)
def test_every_quantised_model_of_the_zoo_equals_tflite_micro(shared_models, npu):
    paths = sorted(shared_models.glob("*/model_int8.tflite"))
    assert paths
    for path in paths:
        model = load(path, npu, **SYSTEMS[npu])
        with np.load(path.with_name("inputs.npz")) as stored:
            samples = model.quantize_inputs({model.inputs[0].name: stored[stored.files[0]][:8]})
        assert_outputs(model, model.run("csim", samples), run_micro(path, samples))


def test_cpu_operators_run_between_the_streams_and_are_reported(tmp_path):
    status, entry = check(tmp_path, models.around_the_cpu(), 'platforms = ["ethos-u55-128"]')
    csim = entry["stages"]["csim"]
    assert (status, entry["cpu_nodes"], csim["details"]["cpu_kernels"]) == (0, ["unit"], "tflite-micro")
    assert csim["layers_compared"] == csim["layers_total"] == 3
    assert csim["counters"]["vela_cpu_operators"] == 1
    assert "not been compared with silicon" in csim["details"]["simulator"]


@pytest.mark.slow
def test_work_that_vela_leaves_on_the_cpu_is_not_counted_as_the_devices(tmp_path):
    file = FileBuilder()
    x = models.convolution(file, file.input(1, 8, 2, 1), 1, kernel=(1, 1))
    models.convolution(file, x, None, kernel=(1, 1))
    chip = 'base = "ethos-u55-128"\noptions.vela_options = ["--ignore-ops", "DEPTHWISE_CONV_2D"]'
    status, entry = check(tmp_path, file, f'platforms = ["npu"]\n[chips.npu]\n{chip}')
    assert (status, len(entry["cpu_nodes"]), entry["device_mac_share"]) == (0, 1, 0.5)


@pytest.mark.slow
def test_a_conversion_between_layers_that_is_left_on_the_cpu_is_a_cpu_node(tmp_path):
    file = FileBuilder()
    x = models.convolution(file, file.input(1, 4, 4, 3), 2)
    models.convolution(file, file.operator("QUANTIZE", [x], file.output(1, 4, 4, 2, name="rescaled")), 2)
    model = load(file.save(tmp_path / "model.tflite"), vela_options=["--ignore-ops", "QUANTIZE"])
    assert model.build.cpu_nodes == ["rescaled"]


def test_a_float_input_and_output_are_converted_on_the_cpu(tmp_path):
    file = FileBuilder()
    codes = file.operator("QUANTIZE", [file.input(1, 4, 4, 3, dtype="float32")], file.output(1, 4, 4, 3))
    file.operator(
        "DEQUANTIZE", [models.convolution(file, codes, 2)], file.output(1, 4, 4, 2, dtype="float32")
    )
    status, entry = check(tmp_path, file, 'platforms = ["ethos-u65-256"]\nallow_cpu_nodes = false')
    assert (status, entry["stages"]["csim"]["status"]) == (0, "ran")


@pytest.mark.parametrize("is_sequence", [False, True])
def test_an_lstm_keeps_its_state_only_in_a_sequence(tmp_path, is_sequence):
    file = models.lstm()
    path, samples = file.save(tmp_path / "model.tflite"), file.samples(3)
    model = load(path, state={} if is_sequence else None)
    assert model.build.counters["vela_cpu_operators"] == 0
    assert_outputs(model, model.run("csim", samples), run_micro(path, samples, keep_state=is_sequence))


@pytest.mark.parametrize(("state", "totals"), [(None, [11, 21, 12, 22]), ({}, [11, 21, 13, 23])])
def test_a_variable_lasts_across_the_npu_and_through_a_sequence(tmp_path, state, totals):
    model = load(models.accumulator().save(tmp_path / "model.tflite"), state=state)
    assert model.run("csim", {"x": np.int8([[[1, 1]], [[2, 2]]])}).fixed["total"].ravel().tolist() == totals
    assert "vela_cycles" not in model.build.counters  # Vela's figure is that of the subgraph that sets up.


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """One convolution, its samples and the content of Vela's file."""
    file = FileBuilder()
    models.convolution(file, file.input(1, 6, 6, 4), 8)
    path = file.save(tmp_path_factory.mktemp("compiled") / "model.tflite")
    return path, file.samples(2), load(path).build.artifacts["compiled"].read_bytes()


def with_command(content, code, parameter=0, payload=None, new_code=None):
    """The file with its first command of this code replaced."""
    edited, position = bytearray(content), content.index(b"COP1") + 32
    while (found := struct.unpack_from("<H", content, position)[0]) != code:
        position += 8 if found & 0x4000 else 4
    struct.pack_into("<HH", edited, position, code if new_code is None else new_code, parameter)
    if payload is not None:
        struct.pack_into("<I", edited, position + 4, payload)
    return bytes(edited)


def test_an_artifact_is_what_runs(compiled, tmp_path):
    path, samples, content = compiled
    (tmp_path / "same.tflite").write_bytes(content)
    (tmp_path / "clamped.tflite").write_bytes(with_command(content, 0x127, parameter=0))
    expected = run_micro(path, samples)
    model = load(path, artifact=str(tmp_path / "same.tflite"))
    assert_outputs(model, model.run("csim", samples), expected)
    model = load(path, artifact=str(tmp_path / "clamped.tflite"))
    assert_outputs(
        model, model.run("csim", samples), {name: np.minimum(y, 0) for name, y in expected.items()}
    )
    model = load(tmp_path / "same.tflite")
    assert_outputs(model, model.run("csim", samples), expected)
    with pytest.raises(RegressionError, match="compiled already, so nothing reads optimise"):
        load(tmp_path / "same.tflite", optimise="Size").run("csim", samples)


@pytest.mark.slow
def test_a_changed_configuration_among_velas_own_options_is_compiled_again(compiled, tmp_path):
    bundled = (
        Path(pytest.importorskip("ethosu.vela").__file__).parents[1] / "config_files/Arm/vela.ini"
    ).read_text()
    system = ["--system-config=Ethos_U55_High_End_Embedded", "--memory-mode=Shared_Sram"]
    options, cycles = [f"--config={tmp_path / 'mine.ini'}", *system], []
    for text in (bundled, bundled.replace("OffChipFlash_clock_scale=0.125", "OffChipFlash_clock_scale=0.01")):
        (tmp_path / "mine.ini").write_text(text)
        cycles.append(load(compiled[0], vela_options=options).build.counters["vela_cycles"])
    assert cycles[0] < cycles[1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"code": 0x002, "new_code": 0x004}, "unknown command 0x0004 at offset"),
        ({"code": 0x000, "new_code": 0x011}, "ends with no STOP"),
        ({"code": 0x002, "new_code": 0x011}, "the CPU, to get .* which nothing wrote"),
        ({"code": 0x10F, "parameter": 0x103}, "CONV command at offset .* reads .* which nothing wrote"),
        ({"code": 0x4010, "payload": 1 << 20}, "writes 0x100000 to .* of the arena, which has"),
        ({"code": 0x11F, "parameter": 0}, "writes to the constants"),
        ({"code": 0x10F, "parameter": 6}, "unknown region 0x6 in IFM_REGION"),
        ({"code": 0x125, "parameter": 16}, "the NPU's own memory, which nothing wrote"),
        ({"code": 0x125, "parameter": 9}, "unknown value 0x9 in ACTIVATION"),
        ({"code": 0x126, "new_code": 0x011}, "needs the register ACTIVATION_MIN"),
        ({"code": 0x4021, "payload": 16}, "weights that cannot be decoded"),
        ({"code": 0x4023, "payload": 16}, "scales for 1 of its 8 channels"),
    ],
)
def test_a_stream_that_cannot_be_trusted_is_refused(compiled, tmp_path, edit, message):
    path, samples, content = compiled
    (tmp_path / "edited.tflite").write_bytes(with_command(content, **edit))
    with pytest.raises(RegressionError, match=message):
        load(path, artifact=str(tmp_path / "edited.tflite")).run("csim", samples)


def test_an_artifact_must_fit_the_platform_and_the_model(compiled, tmp_path):
    path, samples, content = compiled
    artifact = tmp_path / "model_vela.tflite"
    artifact.write_bytes(content)
    with pytest.raises(
        RegressionError, match="compiled for ethos-u55-128, and the platform is ethos-u65-256"
    ):
        load(path, "ethos-u65-256", artifact=str(artifact)).run("csim", samples)
    other = models.around_the_cpu()
    with pytest.raises(RegressionError, match=r"not compiled from other\.tflite"):
        load(other.save(tmp_path / "other.tflite"), artifact=str(artifact)).run("csim", other.samples(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize": "Size"}, "Did you mean 'optimise'"),
        ({"accelerator": "ethos-u55-64"}, "Remove `accelerator`"),
        (
            {"artifact": "model_vela.tflite", "optimise": "Size"},
            "compiled already, so nothing reads optimise",
        ),
        ({"artifact": "absent.tflite"}, r"absent\.tflite"),
    ],
)
def test_wrong_options_are_named(compiled, options, message):
    path, samples, _ = compiled
    with pytest.raises(RegressionError, match=message):
        load(path, **options).run("csim", samples)


def test_an_arg_max_equals_tflite_micro(tmp_path):
    file = FileBuilder()
    axis, index = file.integers(3), file.tensor([1, 2, 3], dtype="int32")
    file.operator("ARG_MAX", [file.input(1, 2, 3, 20), axis], index, "ArgMax", outputType=2)
    path, samples = file.save(tmp_path / "model.tflite"), file.samples(3)
    model = load(path)
    assert_outputs(model, model.run("csim", samples), run_micro(path, samples))


def test_a_sweep_finds_nothing_in_dense_layers_and_pools(tmp_path):
    words = ["--platform=ethos-u55-64", "--operators=FULLY_CONNECTED,MAX_POOL_2D", "--count=4", "--jobs=1"]
    assert main(["sweep", *words, f"--report={tmp_path}"]) == 0
    assert "csim against fixed" in (tmp_path / "sweep.json").read_text()
