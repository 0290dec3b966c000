"""A plan: which tensors are rounded, which of them share an encoding, and what stays in float."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from quantkit.graph.network import Network, Node
from quantkit.graph.operators import OPERATORS
from quantkit.graph.queries import operands
from quantkit.quant.spec import UINT8, QuantSpec
from quantkit.targets.float_reasons import FloatReason

# What must stay in float, with the reason: nodes, and tensors by name.
Exempt = Mapping[Node | str, FloatReason]


@dataclass(frozen=True)
class Layer:
    """A node that multiplies data by a constant weight."""

    node: Node
    bias: str | None
    output: str  # after the bias, which for a MatMul is an Add of its own
    spec: QuantSpec = UINT8
    scale_count: int = 1  # of the weight; each is for an equal run of output channels

    @property
    def data(self) -> str:
        return self.node.inputs[0]

    @property
    def weight(self) -> str:
        return self.node.inputs[1]


@dataclass(frozen=True)
class FusedOp:
    """Nodes that the chip runs as one operator, with no rounding between them."""

    nodes: tuple[Node, ...]
    layer: Layer | None = None
    float_reason: FloatReason | None = None
    float_subject: str = ""  # the operator or type that the reason is about

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.nodes[-1].outputs

    @property
    def is_function(self) -> bool:
        """Whether it is an activation that is spelled out in several nodes."""
        return len(self.nodes) > 1 and not self.layer

    def data(self, network: Network) -> list[str]:
        """What an 8-bit kernel reads as codes, other than a layer's weight and bias."""
        if self.layer:
            return [self.layer.data]
        names = operands(self.nodes[0]) if self.nodes[0].op in OPERATORS else self.nodes[0].reads
        return [name for name in names if name in network.live or not self.is_function]


@dataclass(frozen=True)
class Consumer:
    """A rounded tensor as a step outside its group reads it."""

    tensor: str
    function: tuple[Node, ...] = ()  # the reader's nodes, if it works on each value alone

    @property
    def measured_at(self) -> str:
        """Where the error in this tensor is measured."""
        return self.function[-1].output if self.function else self.tensor


@dataclass(frozen=True)
class EncodingGroup:
    """Tensors with one encoding."""

    tensors: tuple[str, ...]
    sources: tuple[str, ...]  # those whose values make up all the others'
    consumers: tuple[Consumer, ...]
    constants: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None  # for a result, such as a probability, that has any
    spec: QuantSpec = UINT8


@dataclass(frozen=True)
class PlanOptions:
    """What a plan must follow, besides the target's rules."""

    exempt: Exempt = field(default_factory=dict)
    promotion: Literal["float", "int16"] = "float"
    promoted: frozenset[str] = frozenset()  # tensors and weights
    feedback: Mapping[str, str] = field(default_factory=dict)  # the output that feeds each input

    def promoted_to(self, promotion: str) -> frozenset[str]:
        return self.promoted if promotion == self.promotion else frozenset()


@dataclass(frozen=True)
class Plan:
    fused_ops: Sequence[FusedOp]  # every node, in an order that can be run
    groups: Sequence[EncodingGroup]
    results: Sequence[str]  # the graph's outputs, or what a float tail decodes them from
    before_results: Collection[str]  # the results, and all that they depend on
    quantizes_all: bool = True  # or only what layers read
    skipped: Collection[str] = ()  # rounded in the file, but not by the target's compiler

    @property
    def layers(self) -> list[Layer]:
        return [fused.layer for fused in self.fused_ops if fused.layer and not fused.float_reason]

    @property
    def sources(self) -> list[str]:
        return [name for group in self.groups for name in group.sources]

    @property
    def consumed(self) -> list[str]:
        return list(
            dict.fromkeys(consumer.tensor for group in self.groups for consumer in group.consumers)
        )

    @property
    def observed(self) -> list[str]:
        return list(dict.fromkeys(self.sources + self.consumed))
