"""What a converter works with: one operator of the file, and the values of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from quantkit.arrays import Array
from quantkit.backends.tflite.importer.draft import Draft
from quantkit.backends.tflite.importer.files import FileOperator
from quantkit.backends.tflite.importer.values import Value
from quantkit.errors import QuantkitError
from quantkit.graph.network import MAX_PARAMETER_SIZE


@dataclass(frozen=True)
class Call:
    draft: Draft
    operator: FileOperator
    given: Sequence[Value | None]

    def has(self, index: int) -> bool:
        return index < len(self.given) and self.given[index] is not None

    def input(self, index: int = 0) -> Value:
        value = self.given[index]
        if value is None:
            raise ValueError("an input is missing")
        return value

    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(len(self.given))]

    def option(self, name: str) -> Any:
        return self.operator.options.get(name, 0)

    def constant(self, index: int) -> Array:
        """Return an input that must be known, such as a shape. It may be computed from shapes."""
        value = self.input(index)
        if not value.is_constant:
            raise QuantkitError(f"its input {index} depends on the data, and must be a constant.")
        return self.draft.constants[value.plain()]

    def integers(self, index: int) -> list[int]:
        array = self.constant(index)
        if array.size > MAX_PARAMETER_SIZE or array.dtype.kind != "i":
            raise ValueError("not a short list of integers")
        return list(array.ravel().tolist())

    def value(self, values: ArrayLike) -> Value:
        return Value.of(self.draft, self.draft.value(values))


Converter = Callable[[Call], Value | list[Value]]
