"""Sophgo's TPU-MLIR: its integer interpreter as `fixed`, its cmodel as `csim`, and SAIL on the board."""

import filecmp
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import tpu_mlir

TAKES = "float onnx"
PACKAGES = ["tpu-mlir"]
ERRORS = [r"^loc\(.*\): error: ", "accumulator may overflow INT32"]
LAYERS = ["fixed", "csim"]
FORCES = ["force_float"]
CHOICES = [
    *({"options": {"calibration": {"cali_method": name}}} for name in ("max", "mse", "percentile9999")),
    # For CV18xx it builds such a model too, which the chip then computes wrongly.
    {"options": {"asymmetric": True}, "targets": ["bm1684x", "bm1688", "bm1690", "cv186x"]},
]

TOOLS = Path(tpu_mlir.__file__).parent / "python" / "tools"
LIBRARIES = Path(tpu_mlir.__file__).parent / "lib"
METHODS = {"minmax": "max", "mse": "mse", "percentile": "percentile9999"}
CV18XX = ("cv183x", "cv182x", "cv181x", "cv180x")
# run_calibration refuses these, and its table does not depend on the chip.
CALIBRATED_AS_BM1684X = ("bm1690e", "bm1684x2", "sg2380", "sgtpuv8")
PIXEL_FORMATS = ("RGB_PLANAR", "RGB_PACKED", "BGR_PLANAR", "BGR_PACKED", "GRAYSCALE")
OPERATION = re.compile(r'^ *(%\d+)\S* = "(\w+\.\w+)"\((%\d+)?.* -> (.*) loc\((#loc\d*)\)$', re.MULTILINE)
# Such as `tensor<1x8x!quant.uniform<i8:f32, 0.02:-128>>`.
CODES = re.compile(r"tensor<[\dx]*!quant\.uniform<([iu])(8|16|32)[^,]*, ([^:>{]+):?(-?\d*)>>")
CROP = re.compile(
    r"axes = \[1\], ends = .*, hasparamConvert_axes = \[2, 3\], (offset = \[(.*?)\].* -> tensor<([\dx]*)x!)"
)


def environment():
    """Importing tpu_mlir has set its variables. Its libraries are found only after a restart with them."""
    return {}


def flags(job, options):
    """`{"asymmetric": True, "num_core": 2}` as arguments. A file is found from the case's folder."""
    words = []
    for name, value in options.items():
        if isinstance(value, str) and (job.base / value).is_file():
            value = Path(shutil.copy(job.base / value, f"{name}.given")).name
        if isinstance(value, list):  # Shapes keep their brackets.
            value = ",".join(map(str, value)) if np.ndim(value[0]) == 0 else str(value).replace(" ", "")
        if value is not False:
            words.append(f"--{name}" if value is True else f"--{name}={value}")
    return words


def numbers(option):
    return np.array(option.split(",") if isinstance(option, str) else option, float).ravel()


def fed(job, sample):
    """With fuse_preprocess the chip takes a frame of pixels, which it crops, reorders and normalises."""
    if not job.options.get("fuse_preprocess"):
        return sample
    transform = job.options.get("transform", {})
    colours, packed = transform.get("pixel_format", "bgr").upper(), transform.get("channel_format") == "nhwc"
    usual = "GRAYSCALE" if colours == "GRAY" else f"{colours}_{'PACKED' if packed else 'PLANAR'}"
    frame_format = job.options.get("customization_format", usual).upper()
    if frame_format not in PIXEL_FORMATS or job.options.get("aligned_input") or len(sample) > 1:
        raise ValueError(f"fuse_preprocess is checked on one input, unaligned, in {', '.join(PIXEL_FORMATS)}")
    ((name, values),) = sample.items()
    values = values.transpose(0, 3, 1, 2) if packed else values
    mean = numbers(transform.get("mean", 0))[: values.shape[1]]
    scale = numbers(transform.get("scale", 1))[: values.shape[1]]
    frame = job.pixels(values, mean, 1 / scale)
    if not frame_format.startswith(colours):
        frame = frame[:, ::-1]
    size = frame.shape[2:]
    margins = np.maximum(numbers(transform.get("resize_dims", size)).astype(int) - size, 0)
    frame = np.pad(frame, [(0, 0), (0, 0), *((margin // 2, margin - margin // 2) for margin in margins)])
    if "PACKED" in frame_format:
        frame = frame.transpose(0, 2, 3, 1)
    return {f"{name}_raw": np.ascontiguousarray(frame)}


def tool(name, *words):
    script = TOOLS / f"{name}.py"
    if status := subprocess.call([sys.executable, script, *words]):
        raise subprocess.CalledProcessError(status, name)


def float_table(job):
    """The forced layers, each with the narrowest float type that the chip has."""
    names, sources = {}, {}
    for value, operation, operand, _, name in operations(Path("model.mlir").read_text()):
        names[value] = name
        if operation not in ("top.Input", "top.Weight", "top.None"):
            sources[name] = [names.get(operand)]
    # It names a layer after the model's tensor and its operator, as in `scores_Gemm`.
    layers = job.forced("force_float", sources, {name: name.rpartition("_")[0] for name in sources})
    if spaced := [name for name in layers if len(name.split()) > 1]:
        raise ValueError(f"A quantize_table cannot hold {spaced[0]!r}. Rename the tensor without spaces")
    kind = "BF16" if job.target in CV18XX else "F32" if job.target == "bm1684" else "F16"
    return "".join(f"{name} {kind}\n" for name in layers)


def build(job):
    options = {"quantize": "INT8", **job.options}
    transform, calibration = options.pop("transform", {}), options.pop("calibration", {})
    compiled = "model.cvimodel" if job.target in CV18XX else "model.bmodel"
    words = ["--model_name", "model", "--model_def", job.model.name, "--mlir", "model.mlir"]
    fed(job, job.calibration[0])  # It refuses wrong settings sooner than the build would.
    layout = {"channel_format": "none"}
    if options.get("fuse_preprocess"):  # It aborts unless it is told the frame's size.
        shape, packed = job.inputs[0].shape, transform.get("channel_format") == "nhwc"
        layout = {"channel_format": "nchw", "resize_dims": list(shape[1:3] if packed else shape[2:])}
    tool("model_transform", *words, *flags(job, layout | transform))
    if options["quantize"].upper() not in ("F32", "F16", "BF16") and "calibration_table" not in options:
        names = [f"sample_{number}.npz" for number in range(len(job.calibration))]
        for name, sample in zip(names, job.calibration, strict=True):
            np.savez(name, **sample)
        Path("samples.txt").write_text("\n".join(names))
        processor = "bm1684x" if job.target in CALIBRATED_AS_BM1684X else job.target
        words = ["model.mlir", "--data_list", "samples.txt", "--processor", processor, "-o", "table.txt"]
        # Otherwise the tool keeps its own default, which is what its users ship.
        method = {"cali_method": METHODS[job.calibration_method]} if job.states_calibration_method else {}
        tool("run_calibration", *words, *flags(job, method | calibration))
        options = {"calibration_table": "table.txt", **options}
    elif calibration:
        raise ValueError("A float build or a calibration_table leaves `calibration` unread. Remove it")
    if job.force_float:
        if "quantize_table" in options:
            raise ValueError("force_float writes the quantize_table. Remove one of the two")
        Path("floats.txt").write_text(float_table(job), "utf-8")
        options["quantize_table"] = Path("floats.txt")
    # Without --debug it deletes the weights that its interpreter needs.
    words = ["--mlir", "model.mlir", "--processor", job.target, "--model", compiled, "--debug"]
    tool("model_deploy", *words, *flags(job, options))
    (lowered,) = Path().glob("*_tpu.mlir")
    scales, outputs = read_mlir(job)
    Path("outputs.json").write_text(json.dumps(outputs))
    for unused in [*Path().glob("sample_*.npz"), *Path().glob("*_weight.npz"), *Path().glob("*.prototxt")]:
        unused.unlink()
    profile = "".join(path.read_text() for path in Path().glob("compiler_profile_0.txt"))
    cycles = re.search(r"^TCYC : (\d+)", profile, re.MULTILINE)
    return {
        "compiled": compiled,
        "artifacts": {"mlir": lowered, "outputs": "outputs.json"},
        "scales": scales,
        "names": dict(zip(outputs, (each.name for each in job.outputs), strict=True)),
        # Its two stages round a float32 operator, such as the BM1684's Softmax, differently.
        "rtol": None if set(outputs) <= set(scales) else 1e-5,
        "counters": sizes(Path(compiled)) | ({"cycles_estimate": int(cycles[1])} if cycles else {}),
    }


def sizes(compiled):
    """A bmodel embeds megabytes of the chip's firmware, beside which a model's growth would not show."""
    content = compiled.read_bytes()
    modules = (path.read_bytes() for path in LIBRARIES.glob("*_kernel_module.so"))
    embedded = next((module for module in modules if module in content), b"")
    return {"compiled_bytes": len(content) - len(embedded)}


def operations(text):
    """For each: its value, its kind, its first operand, its type and its name."""
    places = dict(re.findall(r'^(#loc\d+) = loc\("(.*)"\)$', text, re.MULTILINE))
    for *parts, place in OPERATION.findall(text):
        # The name is a C string, with two hex digits after a backslash for a quote or any byte past ASCII.
        yield *parts, unquote(places.get(place, "").replace("%", "%25").replace("\\", "%"))


def read_mlir(job):
    """The scale of each quantised tensor, and the names of the outputs."""
    text, final = (next(job.folder.glob(f"*_{step}.mlir")).read_text() for step in ("tpu", "final"))
    compiled = {name for *_, name in operations(final)}
    strips_casts = any(value for key, value in job.options.items() if key.startswith("quant_output"))
    names, scales = {}, {}
    for value, operation, operand, result, name in operations(text):
        names[value] = name
        if found := CODES.fullmatch(result):
            sign, bits, scale, zero_point = found.groups()
            dtype = f"{'u' if sign == 'u' else ''}int{bits}"
            scales[name] = {"scale": float(scale), "zero_point": int(zero_point or 0), "dtype": dtype}
        elif operation == "tpu.Cast" and result.endswith("xf32>") and names.get(operand) in scales:
            scales[name] = scales[names[operand]]
            if strips_casts and name not in compiled:  # The chip hands out the codes before it.
                names[value] = names[operand]
    returned = re.search(r"^ *return (.*?) :", text, re.MULTILINE)[1].split(", ")
    return scales, [names[each.partition("#")[0]] for each in returned]


def plain_crop(found):
    """The interpreter fails on the slice with which fuse_preprocess crops, unless its ends are spelt out."""
    ends = numbers(found[2]) + numbers(found[3].split("x"))
    return f"axes = [], ends = {ends.astype(int).tolist()}, {found[1]}"


def fixed(job, samples):
    import pymlir

    for weights in job.folder.glob("*_tpu*_weights.npz"):  # It looks for them in the current folder.
        Path(weights.name).symlink_to(weights)
    pymlir.set_mem_mode("value_mem")
    interpreter = pymlir.module()
    Path("model.mlir").write_text(CROP.sub(plain_crop, job.artifacts["mlir"].read_text()))
    interpreter.load("model.mlir")
    outputs = json.loads(job.artifacts["outputs"].read_text())
    for sample in (fed(job, sample) for sample in samples):
        for name in interpreter.input_names:
            is_frame = sample[name].dtype == np.uint8
            put = interpreter.set_tensor_from_int if is_frame else interpreter.set_tensor
            put(name, sample[name].astype(np.float32), sample[name].shape)
        interpreter.invoke(True)
        tensors = interpreter.get_all_tensor()
        yield tensors if job.dump_level == 2 else {name: tensors[name] for name in outputs}


def require_own_cmodel(runner, compiled):
    """The tool chooses a chip's cmodel by a link in its own folder, and goes on if it cannot write that."""
    if compiled.endswith(".bmodel") and not os.access(LIBRARIES, os.W_OK):
        wanted = runner.get_cmodel_so(runner.get_chip_from_model(compiled))
        if not filecmp.cmp(LIBRARIES / "libcmodel.so", LIBRARIES / wanted):
            raise PermissionError(f"TPU-MLIR would run another chip's cmodel. Make {LIBRARIES} writable")


def csim(job, samples):
    from tpu_mlir.python.tools import model_runner

    compiled = shutil.copy(job.compiled, job.compiled.name)  # It writes beside the file.
    require_own_cmodel(model_runner, compiled)
    for sample in samples:
        yield model_runner.model_inference(fed(job, sample), compiled, dump_all=job.dump_level == 2)


def as_stored(values, stored):
    if values.dtype.kind == "f" and stored.dtype.kind != "f":
        raise ValueError(
            "The bmodel takes codes, whose scale is not known here. Check it without quant_input"
        )
    return np.ascontiguousarray(values, stored.dtype).reshape(stored.shape)


def hardware(job, samples):
    if job.compiled.suffix != ".bmodel":
        raise ValueError("SAIL runs no cvimodel. Give a CV18xx's hardware stage a command")
    from sophon import sail

    job.versions["board sail"] = sail.__version__
    engine = sail.Engine(str(job.compiled), 0, sail.IOMode.SYSIO)
    (graph,) = engine.get_graph_names()
    # Given arrays in place of tensors, SAIL would rescale integers without their zero points.
    inputs, outputs = engine.create_input_tensors_map(graph), engine.create_output_tensors_map(graph)
    names = json.loads(job.artifacts["outputs"].read_text())
    for sample in samples:
        arrays = fed(job, sample)
        for name, tensor in inputs.items():
            tensor.update_data(as_stored(arrays[name], tensor.asnumpy()))
        engine.process(graph, inputs, outputs)
        yield [outputs[name].asnumpy().copy() for name in names]
