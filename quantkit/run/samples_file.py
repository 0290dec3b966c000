"""samples.json: how each input was fed, and with which samples.

With it, a run needs neither the list of samples nor the user's functions. Runs of version 0.1.0
do not have this file.
"""

from typing import Literal

import numpy as np
from typing_extensions import Self

from quantkit.data.inputs import Input
from quantkit.recipe import Preprocessing
from quantkit.utils.records import Record


class FedInput(Record):
    """One input, with every default of its preprocessing filled in."""

    name: str
    type: str
    shape: tuple[int, ...]  # of the largest sample
    preprocessing: Preprocessing  # a function is given by its name alone

    @classmethod
    def of(cls, fed: Input, shape: tuple[int, ...]) -> Self:
        options = dict(fed.options) | {
            "layout": fed.layout,
            "preprocess": fed.options.function_name,
        }
        return cls(
            name=fed.name, type=fed.dtype.name, shape=shape, preprocessing=Preprocessing(**options)
        )

    def as_input(self) -> Input:
        return Input(self.name, np.dtype(self.type), self.shape, self.preprocessing)


class SamplesFile(Record):
    version: Literal[1] = 1
    inputs: list[FedInput]
    calibration: list[str]  # the content digest of each sample, in the order of its list
    report: list[str]  # empty if the run has no report
