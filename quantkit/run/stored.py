"""A stored run: its encodings, its plan, and how it was fed. This loads no model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field
from typing_extensions import Self

from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.files.structured import Record
from quantkit.graph.network import Network
from quantkit.graph.operators.table import FloatReason
from quantkit.graph.provenance import Scaling, scalings, stored_factors
from quantkit.quant.encoding import Encodings
from quantkit.quant.weights import Layer
from quantkit.recipe import Preprocessing, Recipe
from quantkit.run.folder import DECODE, ENCODINGS, QUANTIZED_MODEL, SAMPLES, joint_digest
from quantkit.run.reading import (
    EncodingsHeader,
    check_one_model,
    model_folders,
    read_recipe_and_report,
    read_record,
)
from quantkit.run.records.common import Decode, NodeState, RunFile
from quantkit.run.records.report import Report
from quantkit.targets.plan import FusedOp, Plan
from quantkit.targets.target import Target

TensorRole = Literal["activation", "weight", "bias", "constant"]


class FedInput(Record):
    """One model input, with every default of its preprocessing filled in."""

    name: str
    type: str
    shape: tuple[int, ...]  # the shape of the largest sample
    preprocessing: Preprocessing  # only the name of a user's function is stored

    @classmethod
    def of(cls, model_input: Input, shape: tuple[int, ...]) -> Self:
        options = dict(model_input.options) | {
            "layout": model_input.layout,
            "preprocess": model_input.options.function_name,
        }
        return cls(
            name=model_input.name,
            type=model_input.dtype.name,
            shape=shape,
            preprocessing=Preprocessing(**options),
        )

    def as_input(self) -> Input:
        return Input(self.name, np.dtype(self.type), self.shape, self.preprocessing)


class SamplesFile(RunFile):
    """The contents of samples.json. With it, a run needs neither its list nor the user's code."""

    inputs: list[FedInput]
    calibration: list[str]  # the content digest of each sample, in the order of its list
    report: list[str]  # empty if the run has no report
    kept: Sequence[str] = ()  # the names of the samples in inputs.npz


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


class PlannedLayer(Record):
    """The layer with which an operator begins, and the integers of its weight."""

    bias: str | None
    output: str  # the tensor after the bias
    bits: int
    signed: bool
    symmetric: bool
    scale_count: int


class PlannedOperator(Record):
    """Nodes of model.float.onnx that run as one operator."""

    nodes: list[str]  # each by its first output
    layer: PlannedLayer | None
    float_kind: FloatReason | None  # None if it runs in integers
    in_decode: bool


class EncodingsFile(EncodingsHeader):
    """The contents of encodings.json."""

    target: Target
    tensors: dict[str, TensorEncoding]
    float_tensors: dict[str, str]  # tensor name -> why it stays in float
    equalization: list[Scaling]
    plan: list[PlannedOperator] | None  # None if it is not known


@dataclass(frozen=True, repr=False)
class StoredRun:
    """The contents of a run folder, without its models."""

    folder: Path
    recipe: Recipe
    encodings: EncodingsFile
    report: Report | None

    @property
    def model_path(self) -> Path:
        """The path of the quantized model."""
        check_one_model(self.folder)
        return self.folder / QUANTIZED_MODEL

    @property
    def decode_path(self) -> Path | None:
        """The path of the float model that runs after the quantized one, if the run has one."""
        return self.folder / DECODE if self.encodings.decode else None


def read_run(folder: Path) -> StoredRun:
    recipe, report = read_recipe_and_report(folder)
    models = model_folders(folder) or {"": folder}
    encodings = {name: read_record(run / ENCODINGS, EncodingsFile) for name, run in models.items()}
    return StoredRun(folder, recipe, encodings.get("") or _joined(encodings), report)


def _joined(models: Mapping[str, EncodingsFile]) -> EncodingsFile:
    """Return the encodings of all models of a pipeline, with names of the form `model/tensor`."""
    fields: dict[str, Any] = {
        key: {f"{m}/{n}": x for m, own in models.items() for n, x in getattr(own, key).items()}
        for key in ("tensors", "float_tensors")
    }
    fields["floats_on_chip"] = [node for own in models.values() for node in own.floats_on_chip]
    fields["model_sha256"] = joint_digest(own.model_sha256 for own in models.values())
    first = next(iter(models.values()))
    return first.model_copy(update=fields | {"decode": None, "plan": None, "equalization": []})


def read_samples_file(folder: Path) -> SamplesFile | None:
    """Read samples.json. Return None if the run has none."""
    return read_record(folder / SAMPLES, SamplesFile) if (folder / SAMPLES).exists() else None


def check_unchanged(run: StoredRun) -> None:
    """Refuse a run whose folder has changed since it was read."""
    if read_run(run.folder).encodings != run.encodings:
        raise QuantkitError(f"{run.folder} holds another run now. Load it again.")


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
    """`replaced` has the new names of each tensor that a rewrite has split."""
    tensors = _tensor_encodings(plan, encodings)
    for name, new_names in replaced.items():
        parts = [part for part in new_names if part in tensors]
        if parts and name not in tensors:
            widest = max(parts, key=lambda part: np.max(tensors[part].scale))
            tensors[name] = tensors[widest].model_copy(update={"parts": parts})
    return EncodingsFile(
        format="quantkit.encodings",
        model_sha256=digest,
        has_digests=True,
        target=target,
        tensors=tensors,
        float_tensors=float_tensors,
        floats_on_chip=list(floats_on_chip),
        plan=[_planned_operator(fused) for fused in plan.fused_ops],
        equalization=scalings(stored_factors(network)),
        decode=decode,
    )


def _tensor_encodings(plan: Plan, encodings: Encodings) -> dict[str, TensorEncoding]:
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
    return tensors


def _planned_operator(fused: FusedOp) -> PlannedOperator:
    return PlannedOperator(
        nodes=[node.output for node in fused.nodes],
        layer=_planned_layer(fused.layer) if fused.layer else None,
        float_kind=fused.float_reason,
        in_decode=fused.in_decode,
    )


def _planned_layer(layer: Layer) -> PlannedLayer:
    return PlannedLayer(
        bias=layer.bias,
        output=layer.output,
        bits=layer.spec.bits,
        signed=layer.spec.signed,
        symmetric=layer.spec.symmetric,
        scale_count=layer.scale_count,
    )
