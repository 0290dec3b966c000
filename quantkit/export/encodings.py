"""encodings.json: how every tensor is encoded, or why it is not."""

from typing import Literal

from quantkit.analysis.records import Record
from quantkit.arithmetic import Encodings
from quantkit.graph.factors import Scaling, scalings, stored_factors
from quantkit.graph.network import Network
from quantkit.targets.plan import Plan


class TensorEncoding(Record):
    role: Literal["activation", "weight", "bias", "constant"]
    type: str
    scale: float
    zero_point: int


class EncodingsFile(Record):
    format: Literal["quantkit.encodings"]
    version: Literal[1] = 1
    model_sha256: str  # of model.quant.onnx
    target: str
    tensors: dict[str, TensorEncoding]
    float_tensors: dict[str, str]  # each with its reason
    equalization: list[Scaling]


def encodings_file(
    network: Network, plan: Plan, encodings: Encodings, target: str, digest: str
) -> EncodingsFile:
    roles = dict.fromkeys(encodings.tensors, "activation") | dict.fromkeys(
        encodings.codes, "constant"
    )
    roles |= {layer.weight: "weight" for layer in plan.layers}
    roles |= {layer.bias: "bias" for layer in plan.layers if layer.bias}
    tensors = {
        name: TensorEncoding.model_validate(
            {"role": roles[name], "type": e.dtype, "scale": e.scale, "zero_point": e.zero_point}
        )
        for name, e in encodings.tensors.items()
    }
    floats = {
        name: step.float_reason or f"inside one operator with {step.nodes[-1]}"
        for step in plan.steps
        for node in step.nodes
        for name in node.outputs
        if name not in tensors
    }
    return EncodingsFile(
        format="quantkit.encodings",
        model_sha256=digest,
        target=target,
        tensors=tensors,
        float_tensors=floats,
        equalization=scalings(stored_factors(network)),
    )
