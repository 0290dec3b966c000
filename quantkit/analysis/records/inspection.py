"""The result of `quantkit inspect`."""

from quantkit.analysis.records.common import NodeState
from quantkit.utils.records import Record


class Port(Record):
    """A graph input or output."""

    name: str
    shape: list[int | None] | None
    layout: str | None
    type: str | None
    quantized_type: str | None = None
    zero_point: int | None = None
    scale: float | None = None


class Inspection(Record):
    model: str
    opset: int
    quantized: bool
    target: str | None  # whose plan `layers` and `float_nodes` follow; None if quantized already
    inputs: list[Port]
    outputs: list[Port]
    operators: dict[str, int]
    layers: list[NodeState]
    float_nodes: list[NodeState]
    refusals: list[str]  # what the target's toolchain would not take
    largest_tensor: str | None  # None while dynamic axes leave sizes open
    largest_tensor_bytes: int | None
