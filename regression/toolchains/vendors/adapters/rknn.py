"""Rockchip's RKNN Toolkit 2, its simulator as `fixed`, and RKNN Toolkit Lite 2 on the board."""

import ast
import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
from rknn.api import RKNN

TAKES = ["float onnx", "quantised onnx"]
PACKAGES = ["rknn-toolkit2"]
LAYERS = ["fixed"]
CAVEAT = "The simulator cannot load the compiled file, so it is not known to be bit-true with the chip."
# The simulator never meets these, and the file is written all the same. Other errors, such as "Unkown op
# target", also come from sound builds.
ERRORS = ["REGTASK: The bit width", "(?i)^E RKNN: .*failed to config", "^E RKNN: .*buffer overflow"]
FORCES = ["force_float", "force_int16"]
CHOICES = [{"options": {"quantized_algorithm": name}} for name in ("kl_divergence", "mmse")]

METHODS = {"minmax": "normal", "mse": "mmse"}
# A row of the compiler's table of layers: the target, then cycles as DDR/NPU/total.
LAYER = re.compile(r"\] \d+ +(\w+) +\w+ +(NPU|CPU|GPU) .* \d+/\d+/(\d+) ")

# The simulator lives only in the object that quantised the model, so the last one is kept by its token.
latest = {}


def writable(tensor, *others, read=onnx.numpy_helper.to_array):
    return np.array(read(tensor, *others))


# RKNN's rule that fuses a Pad writes into the constant that it has read, which onnx hands out read-only.
onnx.numpy_helper.to_array = writable


def check(status, step):
    if status:
        raise RuntimeError(f"{step} returned {status}")


def used_inputs(job):
    """RKNN drops an input on which no output depends, and then refuses samples that have it."""
    graph = onnx.load(job.model).graph
    needed = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if any(attribute.type == attribute.GRAPH for attribute in node.attribute):  # It may read any.
            return [tensor.name for tensor in job.inputs]
        if needed.intersection(node.output):
            needed.update(node.input)
    return [tensor.name for tensor in job.inputs if tensor.name in needed]


def normalisation(job, key, default):
    """A list of channels for each input. RKNN lets a lone input's list stand alone."""
    stated = job.options.get(key) or [[default]] * len(job.inputs)
    lists = stated if isinstance(stated[0], list) else [stated]
    if len(lists) != len(job.inputs):
        raise ValueError(f"`{key}` needs one list for each of the model's {len(job.inputs)} inputs")
    return [channels or [default] for channels in lists]


def fed(job, sample):
    """The chip's inputs for a sample of the float model's."""
    used, arrays = json.loads((job.folder / "inputs.json").read_text()), []
    means, stds = normalisation(job, "mean_values", 0), normalisation(job, "std_values", 1)
    for (name, values), mean, std in zip(sample.items(), means, stds):
        if name in used:
            is_plain = set(mean) == {0} and set(std) == {1}
            arrays.append(values if is_plain else job.pixels(values, mean, std, "float32"))
    return arrays


def saved(arrays, stem):
    paths = [f"{stem}_{position}.npy" for position in range(len(arrays))]
    for path, values in zip(paths, arrays, strict=True):
        np.save(path, values)
    return paths


def hybrid(job, first, dataset, verbose):
    """Rockchip's two steps, with the forced layers written into the table that passes between them."""
    check(first.hybrid_quantization_step1(str(dataset)), "hybrid_quantization_step1")
    first.release()
    files = graph, _, table = [Path(f"model.{suffix}") for suffix in ("model", "data", "quantization.cfg")]
    nodes = onnx.load(graph, format="protobuf").graph.node
    sources = {name: list(node.input) for node in nodes for name in node.output}
    layers = dict.fromkeys(job.forced("force_int16", sources), "int16")
    layers |= dict.fromkeys(job.forced("force_float", sources), "float16")
    rest = table.read_text("utf-8").partition("\nquantize_parameters:")
    table.write_text(f"custom_quantize_layers: {json.dumps(layers)}{rest[1]}{rest[2]}", "utf-8")
    second = RKNN(verbose=verbose)
    check(second.hybrid_quantization_step2(*map(str, files)), "hybrid_quantization_step2")
    for unused in files[:2]:
        unused.unlink()
    return second


def quantised(job, export=None):
    token = (job.folder / "token").read_text()
    if token not in latest:
        while latest:
            latest.popitem()[1].release()
        options = {"quantized_algorithm": METHODS.get(job.calibration_method), **job.options}
        if not options["quantized_algorithm"]:
            raise ValueError("RKNN has no such calibration_method. Set its option quantized_algorithm")
        steps = {key: options.pop(key) for key in ("do_quantization", "auto_hybrid") if key in options}
        dataset = job.folder / "samples.txt"
        if not dataset.exists():  # The file has scales of its own.
            if steps.pop("do_quantization", False):
                raise ValueError("RKNN does not quantise a QDQ model again. Remove do_quantization")
            steps["do_quantization"] = False
        is_hybrid = job.force_float or job.force_int16
        if is_hybrid and (steps.get("auto_hybrid") or not steps.get("do_quantization", True)):
            raise ValueError(
                "Nodes are forced only in a plain quantised build. Remove the keys or the option"
            )
        rknn = RKNN(verbose=bool(export))
        check(rknn.config(target_platform=job.target, **options), "config")
        check(rknn.load_onnx(str(job.model)), "load_onnx")
        if is_hybrid:
            rknn = hybrid(job, rknn, dataset, verbose=bool(export))
        else:
            check(rknn.build(dataset=str(dataset) if dataset.exists() else None, **steps), "build")
        if export:
            check(rknn.export_rknn(export), "export_rknn")
        check(rknn.init_runtime(), "init_runtime")
        latest[token] = rknn
    return latest[token]


def outputs(rknn, arrays):
    return rknn.inference(arrays, data_format=["nchw"] * len(arrays))


def output_scales(job, rknn, compiled):
    """The file states ranges, not scales. A scale is kept where the simulator's outputs bear it out."""
    table = ast.literal_eval(re.search(rb"\{'attrs': [^\0]*\}", compiled)[0].decode())["quant_tab"]
    scales = {}
    ones = {tensor.name: np.ones(tensor.shape, tensor.dtype) for tensor in job.inputs}
    sample = job.calibration[0] if job.calibration else ones
    for each, values in zip(job.outputs, outputs(rknn, fed(job, sample)), strict=True):
        if each.name in table and table[each.name]["dtype"] == "float32":
            low, high = min(0, *table[each.name]["min"]), max(0, *table[each.name]["max"])
            scale = (high - low) / 255
            if scale and np.abs(values / scale - np.rint(values / scale)).max() < 0.01:
                scales[each.name] = (scale, round(-128 - low / scale))
    return scales


def build(job):
    if job.options.get("inputs_yuv_fmt"):
        raise ValueError("Samples cannot be turned back into YUV. Check a build without inputs_yuv_fmt")
    Path("token").write_text(os.urandom(16).hex())
    Path("inputs.json").write_text(json.dumps(used_inputs(job)))
    if job.calibration:
        files = [saved(fed(job, sample), f"sample_{number}") for number, sample in enumerate(job.calibration)]
        Path("samples.txt").write_text("\n".join(map(" ".join, files)))
    with job.capture("compiler.log"):
        rknn = quantised(job, export="model.rknn")
    for unused in Path().glob("check*.onnx"):
        unused.unlink()
    log, compiled = Path("compiler.log").read_text(errors="replace"), Path("model.rknn").read_bytes()
    rows = [row for row in LAYER.findall(log) if not row[0].endswith("putOperator")]
    counters = {}
    if rows:
        counters["cpu_operators"] = sum(target == "CPU" for _, target, _ in rows)
    if cycles := sum(int(row[2]) for row in rows):
        counters["cycles_estimate"] = cycles
    for kind, size in re.findall(r"Total (Internal|Weight) Memory Size: ([\d.]+)KB", log):
        counters[f"{kind.lower()}_memory_bytes"] = round(float(size) * 1024)
    return {
        "compiled": "model.rknn",
        "artifacts": {"inputs": "inputs.json"},
        "scales": output_scales(job, rknn, compiled),
        "counters": counters,
    }


def layers(rknn, arrays):
    """Those that it lists without an error figure were fused, and hold what they would be in float."""
    check(rknn.accuracy_analysis(saved(arrays, "input"), "snapshot"), "accuracy_analysis")
    measured = re.findall(
        r"^\[\w+\] (\S+) +\d", Path("snapshot/error_analysis.txt").read_text(), re.MULTILINE
    )
    files = dict(
        re.findall(r"^(\S+) +(\S+)\.txt", Path("snapshot/map_name_to_file.txt").read_text(), re.MULTILINE)
    )
    return {name: np.load(f"snapshot/simulator/npy/{files[name]}.npy") for name in measured if name in files}


def fixed(job, samples):
    rknn = quantised(job)
    with_layers = job.dump_level == 2 and (job.folder / "samples.txt").exists()
    if job.dump_level == 2 and not with_layers:
        job.details["layers"] = "None, since RKNN analyses a QDQ model's layers only on a board."
    for sample in samples:
        arrays = fed(job, sample)
        tensors = layers(rknn, arrays) if with_layers else {}
        yield tensors | dict(zip((each.name for each in job.outputs), outputs(rknn, arrays), strict=True))


def hardware(job, samples):
    from rknnlite.api import RKNNLite

    lite = RKNNLite()
    check(lite.load_rknn(str(job.compiled)), "load_rknn")
    check(lite.init_runtime(), "init_runtime")
    for part, version in re.findall(r"(API|DRV): *(\S+)", lite.get_sdk_version() or ""):
        job.versions["board rknn " + {"API": "runtime", "DRV": "driver"}[part]] = version
    for sample in samples:
        results = outputs(lite, [np.ascontiguousarray(values) for values in fed(job, sample)])
        if results is None:  # It logs its errors, and raises none.
            raise RuntimeError("inference failed")
        yield results
    lite.release()
