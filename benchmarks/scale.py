"""Many cases, many samples and a large model."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.harness import Bench, one_core, pytest, python, show

SMALL = Path(__file__).parent.parent / "fixtures" / "digits_cnn"


def _small_cases(bench: Bench, count: int) -> Path:
    """The emulator gets two samples, so that the time is the framework's."""
    text = (
        f"model = '{(SMALL / 'model.onnx').as_posix()}'\ninputs = "
        f"'{(SMALL / 'inputs.npz').as_posix()}'\ngolden = false\nsamples.hardware = 2\n"
    )
    return bench.project(f"small{count}", {f"c{index}": text for index in range(count)})


def workers(bench: Bench) -> None:
    root = _small_cases(bench, 200)
    pytest(root, "cases/c0")
    seconds = bench.best(
        {"serial": partial(pytest, root), "-n 2": partial(pytest, root, "-n2")}, min(2, bench.repeats)
    )
    show("200 cases", seconds, "s")
    bench.judge("Speed-up with two workers", [seconds["serial"] / seconds["-n 2"]])


def collection(bench: Bench) -> None:
    root = bench.project("thousand", {f"c{index}": 'model = "absent.onnx"\n' for index in range(1000)})
    with one_core():
        seconds = bench.best({"collect": partial(pytest, root, "--collect-only")})
    bench.judge("Seconds to start and collect 1,000 cases", [seconds["collect"]], most=2)


def growth(bench: Bench) -> None:
    roots = {f"{count} cases": _small_cases(bench, count) for count in (20, 200)}
    model = (bench.models / "mlperf_kws" / "model.onnx").as_posix()
    for count in (500, 5000):
        text = f"model = '{model}'\ninputs = 'inputs.npz'\ncalibration = 'few.npz'\ngolden = false\n"
        roots[f"{count} samples"] = root = bench.project(f"samples{count}", {"kws": text})
        np.savez(root / "cases/kws/inputs.npz", **bench.samples("mlperf_kws", count))
        np.savez(root / "cases/kws/few.npz", **bench.samples("mlperf_kws", 100))
    pytest(roots["20 cases"], "cases/c0")
    pytest(roots["500 samples"])
    with one_core():
        seconds = bench.best({name: partial(pytest, root) for name, root in roots.items()}, repeats=1)
    show("time", seconds, "s")
    show(
        "peak memory",
        {name: pytest(root) / 2**20 for name, root in roots.items() if "samples" in name},
        "MiB",
    )
    bench.judge("Ten times the cases, times the time", [seconds["200 cases"] / seconds["20 cases"]], most=11)
    bench.judge(
        "Ten times the samples, times the time", [seconds["5000 samples"] / seconds["500 samples"]], most=11
    )


def _resnet18() -> onnx.ModelProto:
    """The published architecture with random weights: 1.8 G multiply-accumulates, 11.7 M weights."""
    rng, nodes, constants = np.random.default_rng(0), [], []

    def add(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weights(*shape: int) -> str:
        values = rng.normal(0, np.sqrt(1.5 / np.prod(shape[1:])), shape).astype(np.float32)
        constants.append(numpy_helper.from_array(values, f"w{len(constants)}"))
        return constants[-1].name

    def conv(x: str, channels: int, filters: int, size: int, stride: int) -> str:
        return add(
            "Conv", x, weights(filters, channels, size, size), strides=[stride] * 2, pads=[size // 2] * 4
        )

    x = add("MaxPool", add("Relu", conv("x", 3, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // channels
        branch = conv(add("Relu", conv(x, channels, filters, 3, stride)), filters, filters, 3, 1)
        x = add("Relu", add("Add", branch, x if stride == 1 else conv(x, channels, filters, 1, stride)))
        channels = filters
    y = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), weights(1000, 512), transB=1)
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", [1, 3, 224, 224]), (y, [1, 1000]))
    ]
    graph = helper.make_graph(nodes, "resnet18", *ports, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def large_model(bench: Bench) -> None:
    root = bench.project("large", {})
    onnx.save(_resnet18(), root / "resnet18.onnx")
    start = time.perf_counter()
    with one_core():
        arguments = ("-m", "regression", "check", "resnet18.onnx", "--stages", "fixed,csim")
        peak = python(root, *arguments, REGRESSION_CACHE=str(root / "cache"))
    bench.judge(
        "ResNet-18 through float, fixed and csim from cold, seconds", [time.perf_counter() - start], most=60
    )
    bench.judge("Its peak memory, GB", [peak / 1e9], most=3)
