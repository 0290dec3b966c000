"""Estimate how long a plan takes on the chip, in order to put a price on rewrites.

The unit is the time of one multiply-add in a dense layer. Only ratios of two estimates have a
meaning. docs/rewrites.md compares them with the estimates of vendors' compilers.
"""

from dataclasses import dataclass, replace
from typing import Any

from quantkit.graph.channel_axis import RESHAPES
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network
from quantkit.graph.operators import Kind
from quantkit.graph.queries import channel_axes, kind_of
from quantkit.targets.multiply_adds import elements
from quantkit.targets.plan import FusedOp, Plan
from quantkit.targets.target import Target

DEPTHWISE_COST = 8  # for a multiply-add: a depthwise layer uses one column of the MAC array
ELEMENT_COST = 8  # to read or write one value
FLOAT_COST = 4  # times as long as in 8 bits
LAUNCH_COST = 2**15  # to start an operator


@dataclass(frozen=True)
class Workload:
    """The size of one fused op. Channel counts may be arrays, to price many splits at once."""

    inputs: Any  # channels
    outputs: Any
    input_positions: int  # over all operands
    output_positions: int
    taps: int = 0  # of a layer's kernel
    groups: int | None = 1  # of a layer; None if it is depthwise

    @property
    def is_dense_layer(self) -> bool:
        return bool(self.taps) and self.groups == 1

    def elementwise(self, operands: int) -> "Workload":
        """Return the workload of an element-wise operator on tensors like this op's output."""
        positions = self.output_positions
        return Workload(self.outputs, self.outputs, operands * positions, positions)

    def cost(self, alignment: int) -> Any:
        """A chip works on `alignment` channels at once, so fewer take just as long."""
        inputs, outputs = (-(-n // alignment) * alignment for n in (self.inputs, self.outputs))
        weights = self.taps * outputs * (1 if self.groups is None else inputs / self.groups)
        compute = weights * self.output_positions * (DEPTHWISE_COST if self.groups is None else 1)
        traffic = inputs * self.input_positions + outputs * self.output_positions + weights
        return compute + ELEMENT_COST * traffic + LAUNCH_COST


def workloads(network: Network, plan: Plan) -> dict[FusedOp, Workload]:
    """Return those of the ops that take time. A reshape or a Concat only changes addresses."""
    axes = channel_axes(network)

    def channels(name: str) -> int:
        shape = network.tensors[name].shape or (1,)
        return shape[axes.get(name, 1 if len(shape) == 4 else -1)] or 1

    def workload(fused: FusedOp) -> Workload:
        node, output = fused.nodes[0], fused.outputs[0]
        data = [name for name in node.reads if name in network.live]
        inputs, outputs = max(map(channels, data), default=1), channels(output)
        read = sum(elements(network, name) for name in data) // inputs
        plain = Workload(inputs, outputs, read, elements(network, output) // outputs)
        if linear := Linear.of(network, node):
            groups, rows, columns, taps = linear.kernels(network.constants[node.inputs[1]]).shape
            is_depthwise = columns == 1 and groups > 1
            read = elements(network, node.inputs[0]) // (groups * columns)
            return replace(
                plain,
                inputs=groups * columns,
                outputs=groups * rows,
                input_positions=read,
                taps=taps,
                groups=None if is_depthwise else groups,
            )
        if kind_of(node) is Kind.LAYER:  # a product of two activations
            return replace(
                plain, inputs=(network.tensors[node.inputs[0]].shape or (1,))[-1] or 1, taps=1
            )
        return plain

    return {
        fused: workload(fused)
        for fused in plan.fused_ops
        if fused.outputs[0] in network.live
        and fused.nodes[0].op not in (*RESHAPES, "Identity", "Concat")
    }


def estimated_time(network: Network, plan: Plan, target: Target) -> float:
    return float(
        sum(
            workload.cost(target.channel_alignment) * (FLOAT_COST if fused.float_reason else 1)
            for fused, workload in workloads(network, plan).items()
        )
    )
