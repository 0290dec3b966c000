"""encodings.json: how every tensor is encoded, or why it is not."""

from typing import Literal

from quantkit.graph.factors import Scaling, scalings, stored_factors
from quantkit.graph.network import Network
from quantkit.quant.encoding import Encodings
from quantkit.targets.plan import Plan
from quantkit.targets.target import Target
from quantkit.utils.records import Record

TensorRole = Literal["activation", "weight", "bias", "constant"]


class TensorEncoding(Record):
    role: TensorRole
    type: str
    scale: float | list[float]
    zero_point: int | list[int]
    axis: int | None = None  # along which the lists run


class EncodingsFile(Record):
    format: Literal["quantkit.encodings"]
    version: Literal[1] = 1
    model_sha256: str  # of model.quant.onnx
    target: Target
    tensors: dict[str, TensorEncoding]
    float_tensors: dict[str, str]  # each with its reason
    equalization: list[Scaling]


def encodings_file(
    network: Network,
    plan: Plan,
    encodings: Encodings,
    target: Target,
    digest: str,
    float_tensors: dict[str, str],
) -> EncodingsFile:
    roles: dict[str, TensorRole] = {layer.weight: "weight" for layer in plan.layers}
    roles |= {layer.bias: "bias" for layer in plan.layers if layer.bias}
    tensors = {
        name: TensorEncoding(
            role="activation", type=e.dtype, scale=e.scale, zero_point=e.zero_point
        )
        for name, e in encodings.tensors.items()
    }
    for name, stored in encodings.constants.items():
        tensors[name] = TensorEncoding(
            role=roles.get(name, "constant"),
            type=stored.integers.dtype.name,
            scale=stored.scale.tolist(),
            zero_point=stored.zero_point.tolist(),
            axis=stored.axis if stored.scale.ndim else None,
        )
    return EncodingsFile(
        format="quantkit.encodings",
        model_sha256=digest,
        target=target,
        tensors=tensors,
        float_tensors=float_tensors,
        equalization=scalings(stored_factors(network)),
    )
