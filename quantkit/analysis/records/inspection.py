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
    """A model's inputs, outputs and operators, and how a target would run it."""

    model: str
    opset: int
    quantized: bool
    target: str | None  # the target of `layers` and `float_nodes`; None for a quantized model
    inputs: list[Port]
    outputs: list[Port]
    chip_outputs: list[Port]  # where the target cuts off a decode; empty if it cuts none
    operators: dict[str, int]
    layers: list[NodeState]
    float_nodes: list[NodeState]
    refusals: list[str]  # what the target's toolchain would not accept
    largest_tensor: str | None  # None if dynamic axes leave the sizes unknown
    largest_tensor_bytes: int | None
