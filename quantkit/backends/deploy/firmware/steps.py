"""Decide which of an export's steps have C, and name those that have none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Feed
from quantkit.backends.deploy.raw_inputs import takes_picture, takes_sound
from quantkit.formatting import listed
from quantkit.run.export_file import Contract, DevicePort, DevicePostprocessing
from quantkit.run.folder import DECODE
from quantkit.tasks.postprocessing import ValueTable

Answer = Literal["classes", "ctc", "boxes"]
ANSWERS: dict[str, Answer] = {"classification": "classes", "ctc": "ctc"}


@dataclass(frozen=True)
class Steps:
    """What deploy.c does for one export."""

    contract: Contract
    images: Sequence[int]  # the indices of inputs
    sounds: Sequence[int]
    answer: Answer | None = None
    table_ports: Sequence[DevicePort] = ()  # the buffers, in the order of `output_shapes`
    reads_decode_file: bool = False  # Then they are not the device's, but those of decode.onnx.
    needs_softmax: bool = False

    @classmethod
    def of(
        cls, contract: Contract, outputs: Feed, decoded: Feed, has_fixed_shapes: bool = True
    ) -> Self:
        """`outputs` are the chip's for one sample, and `decoded` are those after the decode."""
        inputs, described = contract.inputs, contract.postprocessing
        images = [index for index, port in enumerate(inputs) if takes_picture(port)]
        front_end = next((port.audio for port in inputs if takes_sound(port)), None)
        sounds = [i for i, p in enumerate(inputs) if takes_sound(p) and p.audio == front_end]
        answer = _answer_of(described) if has_fixed_shapes else None
        if not (answer and described):
            return cls(contract, images, sounds)
        if described.reads == "device":
            return cls(contract, images, sounds, answer, contract.outputs)
        by_name = {port.model_name: port for port in contract.outputs}
        names = list(described.output_shapes)
        if by_name.keys() >= set(names):
            return cls(contract, images, sounds, answer, [by_name[name] for name in names])
        if answer != "boxes" and _is_softmax(outputs, decoded, described.tables[0]):
            return cls(contract, images, sounds, answer, contract.outputs, needs_softmax=True)
        ports = [_plain_port(name, decoded[name]) for name in names]
        return cls(contract, images, sounds, answer, ports, reads_decode_file=True)

    @property
    def described(self) -> DevicePostprocessing:
        assert self.contract.postprocessing
        return self.contract.postprocessing

    @property
    def other_inputs(self) -> list[int]:
        made = {*self.images, *self.sounds}
        return [index for index in range(len(self.contract.inputs)) if index not in made]

    @property
    def reads_values(self) -> bool:
        """Whether the firmware must do something of its own with an output."""
        has_state = any(port.fed_back_from for port in self.contract.inputs)
        has_masks = bool(self.tables("mask prototypes"))
        return not self.answer or self.reads_decode_file or has_state or has_masks

    def tables(self, holds: str) -> list[ValueTable]:
        return [t for t in self.described.tables if t.holds == holds] if self.answer else []

    def notes(self) -> list[str]:
        missing = [*self._missing_before(), *self._missing_after()]
        return [f"deploy.c has no C for {'; nor for '.join(missing)}."] if missing else []

    def _missing_before(self) -> Iterator[str]:
        arrays = []
        for port in (self.contract.inputs[index] for index in self.other_inputs):
            if port.preprocess_function:
                yield f"your --preprocess function, {port.preprocess_function}, for {port.name!r}"
            elif port.audio:
                yield f"the second audio front end, of {port.name!r}"
            elif port.preprocessing:
                yield f"the image {port.name!r}, which is not grey, RGB or RGBA"
            elif not port.fed_back_from:
                arrays.append(port.name)
        if arrays:
            yield f"what makes the values of {listed(arrays)}"

    def _missing_after(self) -> Iterator[str]:
        described = self.contract.postprocessing
        if self.contract.decode_file and (self.reads_decode_file or not self.answer):
            yield f"{DECODE}, on whose outputs the answer depends"
        if self.tables("mask prototypes"):
            yield "the masks, though each box has their coefficients"
        if self.answer:
            return
        if not (described and described.task):
            yield "what follows the outputs, as the run has no task"
        elif described.lacks_anchors:
            yield "the boxes, as their anchors are unknown"
        elif _answer_of(described):
            yield "the answer, as the outputs' shapes depend on their values"
        else:
            yield f"the postprocessing of the task {described.task!r}"


def _answer_of(described: DevicePostprocessing | None) -> Answer | None:
    if not (described and described.tables) or described.lacks_anchors:
        return None
    return "boxes" if described.box_format else ANSWERS.get(described.task)


@np.errstate(all="ignore")
def _is_softmax(outputs: Feed, decoded: Feed, table: ValueTable) -> bool:
    """Return whether the decode is only a Softmax over the table's channels."""
    [logits, *others], scores = outputs.values(), decoded[table.output]
    if others or table.holds != "scores" or logits.size != scores.size:
        return False
    rows, expected = logits.ravel()[table.positions()], scores.ravel()[table.positions()]
    shares = np.exp(rows - rows.max(axis=1, keepdims=True))
    return np.allclose(shares / shares.sum(axis=1, keepdims=True), expected, 1e-4, 1e-12)


def _plain_port(name: str, values: Array) -> DevicePort:
    return DevicePort(
        name=name,
        type=values.dtype.name,
        shape=values.shape,
        layout=None,
        scale=None,
        zero_point=None,
        built_in_mean=None,
        built_in_std=None,
        model_name=name,
        model_shape=values.shape,
        permutation=tuple(range(values.ndim)),
    )
