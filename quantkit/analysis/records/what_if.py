"""The result of `Run.what_if`."""

from quantkit.analysis.records.report import OutputLoss
from quantkit.tasks.results import TaskLoss
from quantkit.utils.records import Record


class Outcome(Record):
    """The accuracy of one version of the model."""

    outputs: list[OutputLoss]
    task: TaskLoss | None
    share_in_8_bits: float  # of the multiply-adds


class WhatIf(Record):
    """A stored model and a changed copy of it, measured on the same samples."""

    samples: int
    changed: list[str]  # the tensors and weights that have another encoding, or none
    before: Outcome
    after: Outcome
