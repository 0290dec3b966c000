"""encodings.json: the encoding of every quantized tensor, and why other tensors stay in float."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from quantkit.analysis.records.common import NodeState
from quantkit.analysis.records.decode import Decode
from quantkit.graph.factors import Scaling, scalings, stored_factors
from quantkit.graph.network import Network
from quantkit.quant.encoding import Encodings
from quantkit.run.report_file import EncodingsHeader
from quantkit.targets.plan import Plan
from quantkit.targets.target import Target
from quantkit.utils.records import Record

TensorRole = Literal["activation", "weight", "bias", "constant"]


class TensorEncoding(Record):
    """The scale and zero point of one tensor. They are lists for per-channel quantization."""

    role: TensorRole
    type: str
    bits: int | None = None  # of integers that have neither 8, 16 nor 32
    scale: float | list[float]
    zero_point: int | list[int]
    axis: int | None = None  # the channel axis, if the scale and zero point are lists
    # Of a split tensor. Its own scale and zero point are those of its widest part.
    parts: list[str] = Field(default_factory=list)


class EncodingsFile(EncodingsHeader):
    """The contents of encodings.json."""

    target: Target
    tensors: dict[str, TensorEncoding]
    float_tensors: dict[str, str]  # tensor name -> why it stays in float
    floats_on_chip: Sequence[NodeState] = ()  # outside the decode, if the chip cannot run float
    equalization: list[Scaling]


def encodings_file(
    network: Network,
    plan: Plan,
    encodings: Encodings,
    replaced: Mapping[str, Sequence[str]],
    target: Target,
    digest: str,
    float_tensors: dict[str, str],
    floats_on_chip: Sequence[NodeState],
    decode: Decode | None,
) -> EncodingsFile:
    roles: dict[str, TensorRole] = {layer.weight: "weight" for layer in plan.layers}
    roles |= {layer.bias: "bias" for layer in plan.layers if layer.bias}
    tensors = {
        name: TensorEncoding(
            role="activation",
            type=encoding.dtype,
            bits=encoding.bits,
            scale=encoding.scale,
            zero_point=encoding.zero_point,
        )
        for name, encoding in encodings.tensors.items()
    }
    for name, constant in encodings.constants.items():
        tensors[name] = TensorEncoding(
            role=roles.get(name, "constant"),
            type=constant.file_type,
            bits=constant.bits,
            scale=constant.scale.tolist(),
            zero_point=constant.zero_point.tolist(),
            axis=constant.axis if constant.scale.ndim else None,
        )
    for name, new_names in replaced.items():
        if name not in tensors and (parts := [part for part in new_names if part in tensors]):
            widest = max(parts, key=lambda part: np.max(tensors[part].scale))
            tensors[name] = tensors[widest].model_copy(update={"parts": parts})
    return EncodingsFile(
        format="quantkit.encodings",
        model_sha256=digest,
        has_digests=True,
        target=target,
        tensors=tensors,
        float_tensors=float_tensors,
        floats_on_chip=floats_on_chip,
        equalization=scalings(stored_factors(network)),
        decode=decode,
    )
