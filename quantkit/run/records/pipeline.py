"""What the report of a pipeline has beyond that of one model."""

from typing import Literal

from quantkit.files.structured import Record
from quantkit.run.records.common import RunFile
from quantkit.tasks.results import MetricLoss

# One encoding on both sides; floats on both sides; or a conversion that the program must make.
Relation = Literal["shared", "float", "converted"]


class PipelineFile(RunFile):
    """The contents of pipeline.json, which marks a folder as a pipeline's run."""

    format: Literal["quantkit.pipeline"]
    models: list[str]  # each is a run in the folder of its name


class HandoverResult(Record):
    """An output that the program gives, unchanged, to an input. Both are `model/tensor`."""

    source: str
    destination: str
    calls: int  # on the calibration samples
    encoding: Relation


class ModelResult(Record):
    """One model of a pipeline."""

    name: str
    calls: int  # on the calibration samples
    kept_calls: int  # on which it was calibrated
    alone: MetricLoss  # the program's first metric, with only this model quantized


class ChangedAnswer(Record):
    """A sample on which the quantized program answers otherwise than the float one."""

    sample: str
    float_answer: str
    quantized_answer: str
    label: str | None
    changed_by: list[str]  # the models that change it when they alone are quantized


class PipelineResult(Record):
    """The models of a program, what passes between them, and how its answers changed."""

    models: list[ModelResult]
    handovers: list[HandoverResult]
    changed_count: int
    changed: list[ChangedAnswer]  # the largest losses first; at most 200
    has_one_answer: bool  # whether the float program answers the same for all samples
