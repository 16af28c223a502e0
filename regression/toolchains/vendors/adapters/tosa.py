"""Arm's converter from TFLite to TOSA, and the TOSA reference model."""

import os
import subprocess
from pathlib import Path

import tosa_converter_for_tflite as converter
import tosa_reference_model as reference

TAKES = "quantised tflite"
PACKAGES = ["tosa-tools", "tosa-converter-for-tflite"]
OPTIONS = ["level"]
LAYERS = "as outputs"
ERRORS = [": error: "]

# The command of this name is a Python script, which takes longer to start than the program takes to run.
TOSA_OPT = Path(reference.__file__).parents[1] / "bin" / "tosa-opt"
# Where the reference model fails it would start gdb, whose backtrace then buries the error.
os.environ.setdefault("TOSA_MODEL_NO_BACKTRACE", "1")


def build(job):
    converter.tflite_flatbuffer_to_tosa_mlir(
        str(job.model), "model.mlir", converter.TosaConverterOutputFormat.Text
    )
    serialise = "--tosa-serialize=tosa-flatbuffer-filename=model.tosa"
    subprocess.run(
        [TOSA_OPT, "model.mlir", "--tosa-convert-integer-type-to-signless", serialise, "-o", os.devnull],
        check=True,
    )
    return {"compiled": "model.tosa", "artifacts": {"mlir": "model.mlir"}}


def csim(job, samples):
    graph, level = job.compiled.read_bytes(), job.options.get("level", "NONE")
    for sample in samples:
        # TOSA has no unsigned type, so such codes travel as signed ones with the same bits.
        inputs = [values.view("int8") if values.dtype == "uint8" else values for values in sample.values()]
        outputs, status = reference.run(graph, inputs, tosa_level=level)
        if status != reference.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"the reference model says {status.name}")
        pairs = zip(outputs, job.outputs, strict=True)
        yield [values.astype("uint8") if tensor.dtype == "uint8" else values for values, tensor in pairs]
