"""The records that reports, comparisons and inspections share."""

from collections.abc import Sequence
from typing import Literal, get_args

from quantkit.files.structured import Record
from quantkit.graph.operators.table import FloatReason


class RunFile(Record):
    """A JSON file of a run or of an export. `run/upgrade.py` reads those of an older version."""

    version: Literal[2] = 2


class NodeState(Record):
    """The precision in which one node runs, and the reason if that is float."""

    name: str
    op: str
    output: str
    float_reason: str | None  # None if it runs in integers
    float_kind: FloatReason | None = None  # the same reason, as a fixed value for programs
    bits: int = 8  # the width of its widest input, if it is not in float
    # Of a layer whose two inputs differ in width.
    weight_bits: int | None = None
    activation_bits: int | None = None
    feeds_layers: bool = True  # False after the last layer
    in_decode: bool = False  # whether it is in decode.onnx

    @property
    def precision(self) -> str:
        """As reports show it: `float`, `8 bits`, or `W4A8` for 4-bit weights and 8-bit data."""
        if self.float_reason:
            return "float"
        if self.weight_bits is None:
            return f"{self.bits} bits"
        return f"W{self.weight_bits}A{self.activation_bits}"


class Finding(Record):
    """A problem that the analysis found, with its evidence and its fix."""

    kind: str
    cause: str
    evidence: str
    mend: str  # the fix that the user can apply
    command: str | None = None  # the end of `mend`, if that is a command

    @property
    def advice(self) -> str:
        """The fix, without its command."""
        return self.mend.removesuffix(self.command or "").rstrip()

    def __str__(self) -> str:
        return f"{self.cause} {self.evidence} {self.mend}"


class Check(Record):
    """The result of comparing one measured figure with one limit."""

    name: str
    passed: bool
    judged: bool = True  # False if it did not pass because the evidence cannot show it
    found: str
    limit: str

    def __str__(self) -> str:
        return f"{self.name}: {self.finding}"

    def of_model(self, model: str) -> "Check":
        """Return the check with the name of its model in a pipeline."""
        return self.model_copy(update={"name": f"{model}: {self.name}"})

    @property
    def finding(self) -> str:
        return f"{self.found}; the limit is {self.limit}" if self.limit else self.found

    @property
    def result(self) -> str:
        return "pass" if self.passed else "FAIL" if self.judged else "unknown"


Decision = Literal["do not ship", "not measured", "check first", "ship"]
DECISIONS: tuple[Decision, ...] = get_args(Decision)  # An earlier one wins over a later one.


class Reason(Record):
    """One piece of evidence, and the decision to which it alone leads."""

    kind: str
    decision: Decision
    text: str
    fix: str = ""  # what the user can do about it


class Decided(Record):
    """A result that shows the decision about its run. `report/decision.py` makes it."""

    decision: Decision | None = None
    reasons: Sequence[Reason] = ()  # The first one decides.

    @property
    def verdict(self) -> str:
        """The decision in words: the reasons that lead to it, and then the measured loss."""
        shown = (r for r in self.reasons if r.decision == self.decision or r.kind == "loss")
        return " ".join([f"{self.decision}.".capitalize(), *(reason.text for reason in shown)])

    @property
    def blockers(self) -> list[Reason]:
        """The reasons for which the gate cannot pass."""
        return [each for each in self.reasons if each.decision in ("do not ship", "not measured")]


class Port(Record):
    """A graph input or output."""

    name: str
    shape: list[int | None] | None
    layout: str | None
    type: str | None
    quantized_type: str | None = None
    zero_point: int | None = None
    scale: float | None = None


class CpuOperator(Record):
    """An operator that the NPU leaves to the CPU."""

    op: str
    tensor: str  # the tensor of the model that needs it
    reason: str


class Placement(Record):
    """What the chip is predicted to run on its NPU, and what on its CPU, without the decode."""

    npu: str | None  # whose rules were applied; None if the target has no NPU
    operators: int
    cpu_operators: int
    on_cpu: list[CpuOperator]  # empty without an NPU, where it would be all of them
    exits: int  # how often the CPU takes over from the NPU
    npu_time_share: float | None  # the fraction of the estimated time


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
    placement: Placement | None = None  # None if the target refuses the model


class TargetFit(Record):
    """How one target would run a model. If it refuses the model, the figures are None."""

    target: str
    refusals: list[str]
    placement: Placement | None = None
    decode_operators: int | None = None  # the nodes of decode.onnx
    weight_bytes: int | None = None
    # The estimated time, as a multiple of this chip's with every operator in integers on its NPU.
    time_ratio: float | None = None


class TargetChoice(Record):
    """One model on several targets."""

    model: str
    targets: list[TargetFit]


class Decode(Record):
    """The float end of the graph, which was cut off for a chip without float operators."""

    sha256: str
    float_bytes: int
    chip_outputs: list[Port]  # the outputs of model.quant.onnx, which the decode reads by name
