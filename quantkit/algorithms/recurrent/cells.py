"""Write one direction of an LSTM or GRU as Gemms and element-wise operators.

Each gate has its own layers, and so its own scales. The equations are those of the ONNX operators.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import count

import numpy as np

from quantkit.graph.network import Node
from quantkit.graph.writer import GraphWriter
from quantkit.utils.arrays import Array


class Cell(ABC):
    """Writes the steps of one direction. A state is a list of tensors, each batch x hidden."""

    GATES: str  # in the order of the operator's weights
    ACTIVATIONS: Sequence[bytes]  # the default ones

    def __init__(self, writer: GraphWriter, node: Node, direction: int, steps: int) -> None:
        self._writer, self._node, self._numbers = writer, node, count()
        self._prefix = f"{node.output}__direction{direction}"
        self.wide: list[str] = []  # the results that carry the state from step to step
        constants, gates = writer.network.constants, len(self.GATES)
        of_inputs, of_state = (
            np.split(constants[name][direction], gates) for name in node.inputs[1:3]
        )
        self._hidden = len(of_state[0])
        bias = constants[node.input(3)][direction] if node.input(3) else np.zeros(2 * gates)
        biases = np.broadcast_to(bias.reshape(2, gates, -1), (2, gates, self._hidden))
        self._of_state = dict(zip(self.GATES, zip(of_state, biases[1], strict=True), strict=True))
        # One layer projects the inputs of all steps.
        rows = self.reshape(node.inputs[0], [-1, of_inputs[0].shape[1]])
        self._projected = {
            gate: self._by_step(self._layer(f"{gate}_input", rows, weight, bias), steps)
            for gate, weight, bias in zip(self.GATES, of_inputs, biases[0], strict=True)
        }

    @abstractmethod
    def step(self, time: int, state: Sequence[str]) -> list[str]:
        """Write one step, and return the next state. An empty name stands for zeros."""

    def op(self, op: str, *inputs: str, label: str = "", **attributes: int) -> str:
        name = f"{self._prefix}_{label or op}{next(self._numbers)}"
        return self._writer.op(op, inputs, name, **attributes)

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", name, self._constant("shape", np.array(shape, np.int64)))

    def take(self, name: str, index: int) -> str:
        """Select one entry of the first axis, and drop that axis."""
        return self.op("Gather", name, self._constant("index", np.array(index, np.int64)))

    def _constant(self, label: str, values: Array) -> str:
        return self._writer.constant(f"{self._prefix}_{label}{next(self._numbers)}", values)

    def _wide(self, op: str, *inputs: str) -> str:
        self.wide.append(self.op(op, *inputs))
        return self.wide[-1]

    def _by_step(self, rows: str, steps: int) -> list[str]:
        if steps == 1:
            return [rows]
        stacked = self.reshape(rows, [steps, -1, self._hidden])
        return [self.take(stacked, time) for time in range(steps)]

    def _layer(self, label: str, data: str, weight: Array, bias: Array) -> str:
        constants = self._constant("weight", weight), self._constant("bias", bias)
        return self.op("Gemm", data, *constants, label=label, transB=1)

    def _from_state(self, gate: str, hidden: str) -> str:
        """Return the gate's recurrent term. For a state of zeros, that is only its bias."""
        weight, bias = self._of_state[gate]
        if not hidden:
            return self._constant("bias", bias)
        return self._layer(f"{gate}_state", hidden, weight, bias)

    def _gate(self, function: str, gate: str, time: int, recurrent: str) -> str:
        return self.op(function, self.op("Add", self._projected[gate][time], recurrent))


class Lstm(Cell):
    GATES, ACTIVATIONS = "iofc", (b"Sigmoid", b"Tanh", b"Tanh")

    def step(self, time: int, state: Sequence[str]) -> list[str]:
        hidden, cell = state

        def gate(letter: str, function: str = "Sigmoid") -> str:
            return self._gate(function, letter, time, self._from_state(letter, hidden))

        new = self._wide("Mul", gate("i"), gate("c", "Tanh"))
        if cell:
            new = self._wide("Add", new, self._wide("Mul", gate("f"), cell))
        return [self.op("Mul", gate("o"), self._wide("Tanh", new)), new]


class Gru(Cell):
    GATES, ACTIVATIONS = "zrh", (b"Sigmoid", b"Tanh")

    def step(self, time: int, state: Sequence[str]) -> list[str]:
        [old] = state
        hidden = old and self._wide("Identity", old)  # Only this copy is quantized.
        update, reset = (
            self._gate("Sigmoid", letter, time, self._from_state(letter, hidden)) for letter in "zr"
        )
        if self._node.attributes.get("linear_before_reset"):
            recurrent = self.op("Mul", reset, self._from_state("h", hidden))
        else:
            recurrent = self._from_state("h", hidden and self.op("Mul", reset, hidden))
        new = self._gate("Tanh", "h", time, recurrent)
        change = self._wide("Sub", new, old) if old else new
        return [self._wide("Sub", new, self._wide("Mul", update, change))]


CELLS: dict[str, type[Cell]] = {"LSTM": Lstm, "GRU": Gru}
