"""PyTorch's ExecuTorch: the quantised module as `fixed`, and the .pte or TOSA's reference model as `csim`."""

import dataclasses
import operator
import os
import warnings
from importlib import metadata
from pathlib import Path

import torch
from executorch import exir
from torch.utils import _pytree
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e

PACKAGES = ["executorch", "torch", "torchao", "tosa-tools"]
OPTIONS = ["is_per_channel", "act_qmin", "act_qmax", "weight_qmin", "weight_qmax"]

# The histogram, which is ExecuTorch's default, minimises the squared error.
OBSERVERS = {"minmax": pt2e.MinMaxObserver, "mse": pt2e.HistogramObserver}
QUANTISE, DEQUANTISE = (f"quantized_decomposed.{name}_per_tensor" for name in ("quantize", "dequantize"))

warnings.simplefilter("ignore", FutureWarning)  # Hundreds of these would push an error out of the log.
torch.set_num_threads(1)
# Where TOSA's reference model fails it would start gdb, whose backtrace then buries the error.
os.environ.setdefault("TOSA_MODEL_NO_BACKTRACE", "1")


def configuration(job, tool):
    if job.calibration_method not in OBSERVERS:
        raise ValueError(f"ExecuTorch's calibration_method is one of {', '.join(OBSERVERS)}")
    config = tool.get_symmetric_quantization_config(**{"is_per_channel": True, **job.options})
    if not job.states_calibration_method:
        return config
    arguments = config.input_activation.observer_or_fake_quant_ctr.p.keywords
    observer = OBSERVERS[job.calibration_method].with_args(**arguments)
    activation = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=observer)
    return dataclasses.replace(config, input_activation=activation, output_activation=activation)


def back_end(job):
    """Its quantiser, its partitioner and the settings of the lowering."""
    if job.target == "xnnpack":
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as tool

        return tool.XNNPACKQuantizer().set_global(configuration(job, tool)), XnnpackPartitioner(), None
    from executorch.backends.arm import quantizer as tool
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    spec = TosaCompileSpec("TOSA-1.0+INT")
    quantiser = tool.TOSAQuantizer(spec).set_global(configuration(job, tool))
    return quantiser, TOSAPartitioner(spec), exir.EdgeCompileConfig(_check_ir_validity=False)


def flat_arguments(program, sample):
    """The sample's tensors, among the arguments that the export made constants."""
    tensors = iter(sample.values())
    return [
        spec.arg.value if hasattr(spec.arg, "value") else torch.tensor(next(tensors))
        for spec in program.graph_signature.input_specs
        if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT
    ]


def arguments(program, sample):
    """The same in the structure that `forward` takes: by position, and by name."""
    return _pytree.tree_unflatten(flat_arguments(program, sample), program.call_spec.in_spec)


def is_call(node, name):
    return name in str(node.target)


def scale_of(node):
    _, scale, zero_point, _, _, dtype = node.args[:6]
    return {"scale": scale, "zero_point": zero_point, "dtype": str(dtype).removeprefix("torch.")}


def layers(graph):
    """The node that quantises each inner tensor, by the name of the node that makes it."""
    last = [node.args[0] for node in graph.output_node().args[0] if is_call(node, DEQUANTISE)]
    inner = [node for node in graph.nodes if is_call(node, QUANTISE) and node not in last]
    return {
        node.args[0].name: node
        for node in inner
        if node.args[0].op == "call_function" and not is_call(node.args[0], DEQUANTISE)
    }


def scales(job, graph):
    outputs = zip(job.outputs, graph.output_node().args[0], strict=True)
    found = {name: scale_of(node) for name, node in layers(graph).items()}
    return found | {output.name: scale_of(node) for output, node in outputs if is_call(node, DEQUANTISE)}


def quantise(job, quantiser):
    program = torch.export.load(job.model)
    module = quantize_pt2e.prepare_pt2e(program.module(check_guards=False), quantiser)
    with torch.no_grad():
        for sample in job.calibration:
            positional, named = arguments(program, sample)
            module(*positional, **named)
    return torch.export.export(quantize_pt2e.convert_pt2e(module), *arguments(program, job.calibration[0]))


def left_on_cpu(graph):
    plumbing = (operator.getitem, torch.ops.higher_order.executorch_call_delegate)
    calls = [node for node in graph.nodes if node.op == "call_function" and node.target not in plumbing]
    return [node.name for node in calls if not is_call(node, "quantized_decomposed.")]


def showing_layers(program):
    """The quantised module on flat arguments, which gives its layers' real values before its outputs.

    The graph is edited in place, since Arm's partitioner reads the quantiser's notes on its nodes.
    """
    module = program.module(check_guards=False)
    graph, dequantise = module.graph, torch.ops.quantized_decomposed.dequantize_per_tensor.default
    output = graph.output_node()
    # XNNPACK never writes a result that it has fused into the next layer, so each gets a node of its own.
    with graph.inserting_before(output):
        shown = [graph.call_function(dequantise, (node, *node.args[1:])) for node in layers(graph).values()]
    output.args = ([*shown, *output.args[0]],)
    graph.set_codegen(torch.fx.graph.CodeGen())
    return torch.fx.GraphModule(module, graph)


def lower(job, program, name):
    """Returns the file that `csim` runs, and the nodes left on the CPU."""
    _, partitioner, settings = back_end(job)
    edge = exir.to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=settings)
    lowered, runnable = edge.exported_program(), f"{name}.pte"
    cpu_nodes = left_on_cpu(lowered.graph)
    if job.target == "tosa":
        if not any(is_call(node, "executorch_call_delegate") for node in lowered.graph.nodes):
            raise RuntimeError("The TOSA back end left every operator on the CPU")
        runnable = f"{name}_lowered.pt2"
        exir.save(lowered, runnable)
    Path(f"{name}.pte").write_bytes(edge.to_executorch().buffer)
    return runnable, cpu_nodes


def build(job):
    quantised = quantise(job, back_end(job)[0])
    torch.export.save(quantised, "quantised.pt2")
    # Names can change as a program is saved, and the stages go by the saved ones.
    quantised = torch.export.load("quantised.pt2")
    shown, found = showing_layers(quantised), scales(job, quantised.graph)
    runnable, cpu_nodes = lower(job, quantised, "model")
    artifacts = {"quantised": "quantised.pt2", "runnable": runnable}
    if layers(quantised.graph):
        # A delegate shows nothing of its inside, so layers take a second program, which may fail.
        try:
            program = torch.export.export(shown, tuple(flat_arguments(quantised, job.calibration[0])))
            artifacts["layers"], _ = lower(job, program, "layers")
        except Exception as error:
            artifacts["layers_error"] = "layers_error.txt"
            Path("layers_error.txt").write_text(repr(error), "utf-8")
    # The quantised module computes in float between its roundings, so it only comes close to the kernels.
    return {
        "compiled": "model.pte",
        "artifacts": artifacts,
        "scales": found,
        "cpu_nodes": cpu_nodes,
        "approximate": True,
    }


def named(job, layer_names, tensors):
    names = [*layer_names, *(output.name for output in job.outputs)]
    return {name: values.numpy().copy() for name, values in zip(names, tensors, strict=True)}


def fixed(job, samples):
    program = torch.export.load(job.artifacts["quantised"])
    module, names = showing_layers(program), layers(program.graph)
    for sample in samples:
        with torch.no_grad():
            found = named(job, names, module(*flat_arguments(program, sample)))
        yield found if job.dump_level == 2 else [found[output.name] for output in job.outputs]


def on_xnnpack(path):
    from executorch.kernels import quantized  # noqa: F401 (the kernels for roundings outside the delegate)
    from executorch.runtime import Runtime

    return Runtime.get().load_program(path).load_method("forward").execute


def on_tosa(path):
    from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch

    module = exir.load(path).module(check_guards=False)

    def execute(flat):
        with torch.no_grad(), TosaReferenceModelDispatch():
            return torch.fx.Interpreter(module).run(*flat, enable_io_processing=False)

    return execute


def layer_runner(job, load, flat):
    """The second program, if it was built and runs on this sample. The report says if it was not."""
    try:
        if "layers_error" in job.artifacts:
            raise RuntimeError(job.artifacts["layers_error"].read_text("utf-8"))
        execute = load(job.artifacts["layers"])
        execute(flat)
    except Exception as error:
        job.details["layers"] = f"None, since a build with them as outputs fails: {str(error)[:400]}"
        return None
    job.details["layers"] = "From a second build, which has them as outputs."
    return execute


def csim(job, samples):
    load = {"xnnpack": on_xnnpack, "tosa": on_tosa}[job.target]
    program, execute = torch.export.load(job.artifacts["quantised"]), load(job.artifacts["runnable"])
    names, with_layers = layers(program.graph), None
    for number, sample in enumerate(samples):
        flat = flat_arguments(program, sample)
        if number == 0 and names and job.dump_level == 2:
            with_layers = layer_runner(job, load, flat)
        shown = named(job, names, with_layers(flat)) if with_layers else {}
        yield shown | named(job, [], execute(flat))


def hardware(job, samples):
    if job.target != "xnnpack":
        raise ValueError("No board runs TOSA itself. Choose executorch-xnnpack, or a command for hardware")
    job.versions["board executorch"] = metadata.version("executorch")
    return csim(job, samples)
