"""Run a written file in LiteRT, and compare each of its operators with our simulator."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quantkit.arrays import Array, Feed
from quantkit.backends.backend import DeviceModel
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.tflite import tensors
from quantkit.backends.tflite.refusals import broken_rules
from quantkit.backends.tflite.tensors import FLOAT, before_reshape, bilinear_drift
from quantkit.backends.tflite.values import inverse
from quantkit.backends.tflite.writer import Graph
from quantkit.errors import QuantkitError
from quantkit.formatting import count_text
from quantkit.graph.network import Network, Tensor
from quantkit.graph.provenance import AFTER_QUANTIZE
from quantkit.graph.session import Session
from quantkit.quant.encoding import Encodings
from quantkit.quant.lowering import lower
from quantkit.run.export_file import to_device, to_model
from quantkit.run.records.common import Check

# Each has its own code, and they object to different faults.
KERNEL_SETS = {
    "XNNPACK": OpResolverType.AUTO,
    "built-in": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
COMPARED_SAMPLES = 2
# By the bits of the activations. 16-bit kernels interpolate Sigmoid, Tanh and Softmax in a table.
MOST_STEPS = {8: 1, 16: 64}
NORM_STEPS = 2  # more, for a normalization: it scales up the rounding of its 16-bit tensors
NOTED_DRIFT = 0.01  # of a pixel


def rules_check(graph: Graph) -> Check:
    broken = list(broken_rules(graph))
    return Check(
        name="broken rules of TFLite's kernels",
        passed=not broken,
        found=f"{len(broken)} ({broken[0]})" if broken else "0",
        limit="0",
    )


def operators_check(
    chip: ChipModel, feeds: Sequence[Feed], graph: Graph, file: bytes, model: DeviceModel
) -> Check:
    runtime, found = LiteRT(file, "built-in", keeps_tensors=True), []
    comparison = StepComparison(graph, chip.network, chip.encodings)
    for feed in feeds[:COMPARED_SAMPLES]:
        runtime.run(list(to_device(model.inputs, feed).values()))
        found.append(comparison.steps(runtime.tensors(graph, comparison.tensors), feed))
    return steps_check("LiteRT", found, MOST_STEPS[chip.target.activation_spec.bits])


def steps_check(runtime: str, found: Sequence[Mapping[str, int]], limit: int) -> Check:
    """`found` has the difference of each tensor, for each sample."""
    counts = ((count, name) for steps in found for name, count in steps.items())
    worst, name = max(counts, default=(0, ""))
    return Check(
        name=f"each operator in {runtime}, against our simulator",
        passed=worst <= limit,
        found=count_text(worst, "step") + (f", at {name!r}" if worst > limit else ""),
        limit=count_text(limit, "step"),
    )


def drift_notes(graph: Graph) -> list[str]:
    notes = []
    for operator in graph.operators:
        result = operator.outputs[0]
        drift = _drift_of(result) if operator.code == "RESIZE_BILINEAR" else 0
        if drift >= NOTED_DRIFT:
            notes.append(
                f"LiteRT's built-in kernels and TFLite Micro place the samples of the Resize "
                f"{graph.names[result]!r} up to {drift:.2f} pixels off. --keep-float avoids that."
            )
    return notes


def outputs_in_litert(
    feeds: Sequence[Feed], file: bytes, model: DeviceModel, kernels: str
) -> list[Feed]:
    runtime = LiteRT(file, kernels)
    inputs = (list(to_device(model.inputs, feed).values()) for feed in feeds)
    return [to_model(model.outputs, runtime.run(arrays)) for arrays in inputs]


class LiteRT:
    def __init__(self, file: bytes, kernels: str, keeps_tensors: bool = False) -> None:
        try:
            self.interpreter = Interpreter(
                model_content=file,
                experimental_op_resolver_type=KERNEL_SETS[kernels],
                experimental_preserve_all_tensors=keeps_tensors,
            )
            self.interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise QuantkitError(f"LiteRT's {kernels} kernels refuse the model: {error}") from error

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Take and return the arrays as the file has them, in its order."""
        interpreter = self.interpreter
        for port, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(port["index"], array)
        try:
            interpreter.invoke()
        except RuntimeError as error:
            raise QuantkitError(f"LiteRT cannot run the model: {error}") from error
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

    def tensors(self, graph: Graph, wanted: Sequence[tensors.Tensor]) -> list[Array]:
        """Return inner tensors of the last run. This needs `keeps_tensors`."""
        numbers = {tensor: number for number, tensor in enumerate(graph.names)}
        return [self.interpreter.get_tensor(numbers[tensor]) for tensor in wanted]


class StepComparison:
    """Compares each quantized tensor of a file with what our simulator computes for it.

    The simulator starts from the runtime's own earlier tensors, so differences do not add up.
    """

    def __init__(self, graph: Graph, network: Network, encodings: Encodings) -> None:
        self.graph, self.encodings = graph, encodings.tensors
        self._compared: dict[str, tensors.Tensor] = {}
        for name, value in graph.values.items():
            # A RESHAPE is not in the file if it was merged with the next one.
            tensor = value.tensor if value.tensor in graph.names else before_reshape(value.tensor)
            is_computed = tensor in graph.names and tensor.data is None and name in network.producer
            if is_computed and name in encodings.tensors:
                self._compared[name] = tensor
        self.tensors = list(dict.fromkeys(self._compared.values()))
        cut = _cut_at(lower(network, encodings), self._compared)
        self.session = Session(cut, optimize=False) if self._compared else None

    def steps(self, arrays: Sequence[Array], feed: Feed) -> dict[str, int]:
        """Return the largest difference of each tensor. `arrays` are a runtime's `tensors`."""
        computed = dict(zip(self.tensors, arrays, strict=True))
        integers, given, found = {}, {}, {}
        for name, tensor in self._compared.items():
            value = self.graph.values[name]
            stored = computed[tensor].reshape(value.tensor.shape)
            integers[name] = stored.transpose(inverse(value.layout))
            given[name] = np.asarray(self.encodings[name].dequantize(integers[name]))
        simulated = self.session.run(feed | given) if self.session else {}
        for name, array in integers.items():
            expected = self.encodings[name].quantize(simulated[name + AFTER_QUANTIZE])
            # The known drift of RESIZE_BILINEAR explains this much, at the steepest edge.
            explained = math.ceil(_drift_of(self.graph.values[name].tensor) * 255)
            explained += NORM_STEPS * _comes_from_16_bits(self.graph.values[name].tensor)
            explained += _noise_of(self.graph.values[name].tensor)
            found[name] = max(int(np.abs(expected.astype(int) - array).max()) - explained, 0)
        return found


def _drift_of(result: tensors.Tensor) -> float:
    """Return by how many pixels an int8 RESIZE_BILINEAR may be off; 0 for other operators."""
    result = before_reshape(result)
    source = result.source
    if not source or source.code != "RESIZE_BILINEAR" or result.dtype != np.int8:
        return 0
    return bilinear_drift(source.inputs[0].shape[1:3], result.shape[1:3], source.options)


def _noise_of(result: tensors.Tensor) -> int:
    """Return the steps that float32 costs the simulator, where a sum is 0 and its scale tiny."""
    source = before_reshape(result).source
    given = source.inputs[0].encoding if source and source.code in ("MEAN", "SUM") else None
    if not (given and result.encoding):
        return 0
    return int(np.ptp(given.limits) * given.scale * np.finfo("f4").eps / result.encoding.scale)


def _comes_from_16_bits(result: tensors.Tensor) -> bool:
    source = before_reshape(result).source
    return bool(source and source.code == "QUANTIZE" and source.inputs[0].dtype == np.int16)


def _cut_at(network: Network, given: Collection[str]) -> Network:
    """Make these tensors inputs, and what the graph computes for them its outputs."""
    nodes = [
        node.changed(outputs=[node.output + AFTER_QUANTIZE]) if node.output in given else node
        for node in network.nodes
    ]
    inputs = {name: Tensor(FLOAT).declared(name) for name in given}
    cut = replace(network, nodes=nodes, inputs={**network.inputs, **inputs})
    return cut.with_outputs(name + AFTER_QUANTIZE for name in given)
