"""Quantize a small network without the rest of the pipeline, write it, and run it in LiteRT."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pytest
from nets import sqnr

from quantkit.backends.tflite.checks import LiteRT, StepComparison
from quantkit.backends.tflite.flatbuffer import to_flatbuffer
from quantkit.backends.tflite.values import inverse
from quantkit.backends.tflite.writer import to_graph
from quantkit.graph.editing import Editor
from quantkit.graph.opsets import newest_runnable
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.quant.encoding import Encodings
from quantkit.quant.lowering import lower
from quantkit.quant.weights import round_to_nearest
from quantkit.targets.passes import load_pass
from quantkit.targets.plan import PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.targets.target import load_target

cached_target = cache(load_target)


@dataclass
class Written:
    network: object
    encodings: Encodings
    graph: object
    feed: dict

    @property
    def codes(self):
        return [operator.code for operator in self.graph.operators]

    @cached_property
    def file(self):
        return to_flatbuffer(self.graph)

    @cached_property
    def inputs(self):
        arrays = [
            (self.feed[name].transpose(value.layout), value.tensor)
            for name, value in self.graph.inputs.items()
        ]
        return [t.encoding.quantize(a) if t.encoding else a.astype(t.dtype) for a, t in arrays]

    @cached_property
    def simulated(self):
        return Session(lower(self.network, self.encodings), optimize=False).run(self.feed)

    @cached_property
    def comparison(self):
        return StepComparison(self.graph, self.network, self.encodings)

    def steps(self, kernels):
        """The largest difference of any operator from the simulator."""
        (runtime := LiteRT(self.file, kernels, keeps_tensors=True)).run(self.inputs)
        return self.steps_of(runtime.tensors(self.graph, self.comparison.tensors))

    def steps_of(self, tensors):
        return max(self.comparison.steps(tensors, self.feed).values(), default=0)

    def sqnr(self, kernels):
        return self.sqnr_of(LiteRT(self.file, kernels).run(self.inputs))

    def sqnr_of(self, outputs):
        """The worst output against the simulator's."""
        found = []
        for (name, value), array in zip(self.graph.outputs.items(), outputs, strict=True):
            encoding, array = value.tensor.encoding, array.transpose(inverse(value.layout))
            assert array.shape == self.simulated[name].shape
            found.append(
                sqnr(self.simulated[name], encoding.dequantize(array) if encoding else array)
            )
        return min(found)


def written(net, target_name="tflite", quantized=True, images=None):
    return Sampled(net, quantized).written(target_name, quantized, images)


class Sampled:
    """A network and its tensors for one sample, which all targets share."""

    def __init__(self, net, quantized=True):
        if net.opset > newest_runnable():
            pytest.skip(f"this onnxruntime cannot run opset {net.opset}")
        if quantized:
            net.opset = max(net.opset, cached_target("tflite-16x8").lowest_opset)
        self.network = net.network()
        for name in (
            cached_target("tflite").passes if quantized and is_rewritten(net.nodes[-1]) else ()
        ):
            list(load_pass(name)[1](editor := Editor(self.network)))
            self.network = trace(editor.result(), {})
        self.feed = {name: np.asarray(array * 4) for name, array in net.feeds(1)[0].items()}
        session = Session(self.network.with_outputs(self.network.producer), optimize=False)
        self.values = {**self.network.constants, **self.feed, **session.run(self.feed)}

    def written(self, target_name="tflite", quantized=True, images=None):
        network, target = self.network, cached_target(target_name)
        encodings = min_max_encodings(network, target, self.values) if quantized else Encodings()
        graph = to_graph(network, encodings, target, images or {})
        model = Written(network, encodings, graph, self.feed)
        if not quantized:
            model.simulated = self.values
        return model


def is_rewritten(node):
    """Whether a pass of the targets rewrites the node. They are too slow to run on all cases."""
    return node.op_type in ("Sum", "Mean", "Swish") or any(a.s == b"cubic" for a in node.attribute)


def min_max_encodings(network, target, values):
    plan = make_plan(network, target, PlanOptions())
    tensors, constants = {}, {}
    for group in plan.groups:
        seen = np.concatenate([values[name].ravel() for name in group.sources + group.constants])
        encoding = group.spec.encoding(seen.min(), seen.max())
        tensors |= dict.fromkeys(group.tensors, encoding)
        constants |= {name: encoding.stored(values[name]) for name in group.constants}
    for layer in plan.layers:
        constants |= round_to_nearest(network, layer, tensors[layer.data]).constants
    return Encodings(tensors, constants)
