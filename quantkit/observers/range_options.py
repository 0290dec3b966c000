"""The options for choosing activation ranges."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantkit.errors import QuantkitError, suggestion
from quantkit.observers.distribution import Range
from quantkit.sensitivity.sensitivity import ValueSensitivity
from quantkit.targets.plan import Plan


@dataclass(frozen=True)
class RangeOptions:
    """Everything that decides the activation ranges, other than the statistics."""

    observer: str = "auto"
    # The range that any image can have, by input.
    pixels: Mapping[str, Range] = field(default_factory=dict)
    given: Mapping[str, Range] = field(default_factory=dict)  # ranges set by the user
    # The sensitivities by which `auto` weights the values.
    by_value: Mapping[str, ValueSensitivity] = field(default_factory=dict)
    # The weight of a clipping error relative to a rounding error of the same size. Clipping errors
    # of neighbouring values add up, while rounding errors cancel. Also, large values usually matter
    # most.
    clip_penalty: float = 4

    def check(self, plan: Plan) -> None:
        """Reject a range for a tensor that is not quantized, and different ranges in one group."""
        quantized = [name for group in plan.groups for name in group.tensors]
        for name in self.given.keys() - quantized:
            raise QuantkitError(
                f"the recipe gives a range for {name!r}, which is not a quantized activation."
                + (suggestion(name, quantized) or " encodings.json lists them.")
            )
        for group in plan.groups:
            names = [name for name in group.tensors if name in self.given]
            if len({self.given[name] for name in names}) > 1:
                raise QuantkitError(f"{names} share one encoding. Give them one range.")
