"""samples.json: the preprocessing of each input, and the digests of the samples.

With this file, a run needs neither the list of samples nor the user's functions. Runs of version
0.1.0 do not have it.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from typing_extensions import Self

from quantkit.data.inputs import Input
from quantkit.recipe import Preprocessing
from quantkit.utils.records import Record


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


class SamplesFile(Record):
    """The contents of samples.json."""

    version: Literal[1] = 1
    inputs: list[FedInput]
    calibration: list[str]  # the content digest of each sample, in the order of its list
    report: list[str]  # empty if the run has no report
    kept: Sequence[str] = ()  # the names of the samples in inputs.npz
