"""Find a layer normalization or RMS normalization by what it computes, however it is spelled."""

import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from quantkit.graph import norm_algebra as algebra
from quantkit.graph.network import Network, Node
from quantkit.graph.norm_algebra import Deviation, Polynomial
from quantkit.utils.arrays import Array

MOST_NODES, MOST_TERMS = 48, 8  # far more than any spelling has
EXPONENTS = {"Reciprocal": -1, "Sqrt": 0.5}
REDUCTIONS = ("GlobalAveragePool", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare")
RESHAPES = ("Expand", "Reshape", "Unsqueeze")


@dataclass(frozen=True)
class SpelledNorm:
    """Nodes that compute `(input - mean) / deviation * gain + offset`."""

    input: str
    core: frozenset[Node]  # the nodes up to the first normalized tensor
    output: str  # after any further gain and offset
    deviation: Deviation
    gain: Array
    offset: Array | None


def find_spelled_norms(network: Network) -> Iterator[SpelledNorm]:
    order, taken = {node: index for index, node in enumerate(network.nodes)}, set[str]()
    for name in (*network.inputs, *network.producer):
        # The input is where the paths part: one to the statistics, and one to the division.
        is_fork = len(network.readers[name]) > 1 and name in network.live and name not in taken
        tensor = network.tensors[name]
        if is_fork and tensor.dtype == np.float32 and tensor.rank:
            with np.errstate(all="ignore"):
                norm = _Tracer(network, name).first_norm(order)
            if norm:
                taken |= {node.inputs[0] for node in norm.core} - {norm.output}
                yield norm


class _Tracer:
    """Follows `x` through the nodes that read it, and keeps each result as a polynomial."""

    def __init__(self, network: Network, x: str) -> None:
        self._network, self._x, self._shape = network, x, network.tensors[x].shape or ()
        self._values = {x: algebra.variable(algebra.X)}

    def first_norm(self, order: Mapping[Node, int]) -> SpelledNorm | None:
        network = self._network
        waiting = sorted(order[node] for node in network.readers[self._x])
        while waiting and len(self._values) < MOST_NODES:
            node = network.nodes[heapq.heappop(waiting)]
            if node.output in self._values or not self._follow(node):
                continue
            if norm := self._norm_at(node.output):
                return norm
            for reader in network.readers[node.output]:
                heapq.heappush(waiting, order[reader])
        return None

    def _norm_at(self, name: str) -> SpelledNorm | None:
        network = self._network
        if not (found := algebra.as_normalization(self._values[name])):
            return None
        core, pending = set(), [name]
        while pending:
            core.add(node := network.producer[pending.pop()])
            earlier = (n for n in node.inputs if n in self._values and n != self._x)
            pending += [n for n in earlier if network.producer[n] not in core]
        if len(core.intersection(network.readers[self._x])) < 2:
            return None
        while found[2] is None and (reader := network.sole_reader(name)) and self._follow(reader):
            if not (longer := algebra.as_normalization(self._values[reader.output])):
                break
            name, found = reader.output, longer
        return SpelledNorm(self._x, frozenset(core), name, *found)

    def _follow(self, node: Node) -> bool:
        """Store the node's result, and return True, if it is a polynomial."""
        result = self._result(node)
        if not result or len(result) > MOST_TERMS:
            return False
        if algebra.depends_on_x(result) and not all(map(self._lines_up, node.inputs)):
            return False
        self._values[node.output] = result
        return True

    def _lines_up(self, name: str) -> bool:
        """Return whether the tensor's axes meet the same axes of `x`, as a statistic's must."""
        if name not in self._values:
            return True
        shape = self._network.tensors[name].shape or ()
        return len(shape) == len(self._shape) and all(
            size in (1, None, whole) or whole is None
            for size, whole in zip(shape, self._shape, strict=True)
        )

    def _result(self, node: Node) -> Polynomial | None:
        operands = [self._operand(name) for name in node.inputs if name]
        known = [each for each in operands if each]
        if not operands or not (first := operands[0]):
            return None
        if node.op in RESHAPES:
            return None if algebra.depends_on_x(first) else first
        if node.op in REDUCTIONS:
            return self._reduced(node, first)
        if len(known) < len(operands):
            return None
        match node.op:
            case "Add" | "Sum":
                return algebra.total(pair for each in known for pair in each.items())
            case "Sub":
                return algebra.total([*first.items(), *((k, -c) for k, c in known[1].items())])
            case "Neg":
                return algebra.product(first, algebra.constant(-1))
            case "Mul":
                return reduce(algebra.product, known)
            case "Div" if inverse := algebra.power(known[1], -1):
                return algebra.product(first, inverse)
            case "Reciprocal" | "Sqrt":
                return algebra.power(first, EXPONENTS[node.op])
            case "Pow" if (exponent := algebra.number(known[1])) is not None:
                return algebra.power(first, exponent)
            case "Abs" if all(map(self._squares, self._network.readers[node.output])):
                return first
            case "Relu":
                return algebra.at_least(first, 0)
            case "Max" | "Clip" if len(known) == 2 and node.inputs[1]:
                value, floor = known if algebra.number(first) is None else known[::-1]
                least = algebra.number(floor)
                return None if least is None else algebra.at_least(value, least)
        return None

    def _squares(self, node: Node) -> bool:
        if node.op == "Pow":
            return algebra.number(self._operand(node.inputs[1])) == 2
        return node.op in ("ReduceL2", "ReduceSumSquare") or (
            node.op == "Mul" and len(node.reads) == 1
        )

    def _operand(self, name: str) -> Polynomial | None:
        if (array := self._network.constants.get(name)) is not None:
            return algebra.constant(array) if array.size and array.dtype.kind in "if" else None
        size = _fixed_size(self._network, name)
        return algebra.constant(size) if size else self._values.get(name)

    def _reduced(self, node: Node, values: Polynomial) -> Polynomial | None:
        rank, constants = len(self._shape), self._network.constants
        given = node.attributes.get("axes", constants.get(node.input(1), ()))
        if not algebra.depends_on_x(values) or node.attributes.get("noop_with_empty_axes"):
            return None
        if node.input(1) and node.input(1) not in constants:
            return None
        every = range(2 if node.op == "GlobalAveragePool" else 0, rank)
        axes = tuple(sorted(int(axis) % rank for axis in given) or every)
        if node.op in ("ReduceL2", "ReduceSumSquare"):
            values = algebra.product(values, values)
        if not (mean := algebra.mean(values, axes)) or node.op in (
            "ReduceMean",
            "GlobalAveragePool",
        ):
            return mean
        if not (count := math.prod(self._shape[axis] or 0 for axis in axes)):
            return None
        total = algebra.product(mean, algebra.constant(count))
        return algebra.power(total, 0.5) if node.op == "ReduceL2" else total


def _fixed_size(network: Network, name: str) -> int | None:
    """Return the value of `shape[axis]`. It is not folded if another axis is dynamic."""
    gather = network.producer.get(network.before_cast(name))
    if (
        not gather
        or gather.op != "Gather"
        or np.size(network.constants.get(gather.inputs[1], ())) != 1
    ):
        return None
    reader = network.producer.get(gather.inputs[0])
    if not reader or reader.op != "Shape" or not (shape := network.tensors[reader.inputs[0]].shape):
        return None
    sizes = shape[reader.attributes.get("start") : reader.attributes.get("end")]
    return sizes[int(network.constants[gather.inputs[1]].item())]
