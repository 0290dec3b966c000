"""What decides the ranges, besides the statistics."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantkit.errors import QuantkitError, suggestion
from quantkit.observers.distribution import Range
from quantkit.sensitivity.sensitivity import ValueSensitivity
from quantkit.targets.plan import Plan


@dataclass(frozen=True)
class RangeOptions:
    observer: str = "auto"
    pixels: Mapping[str, Range] = field(default_factory=dict)  # what any image gives each input
    given: Mapping[str, Range] = field(default_factory=dict)  # by the user
    by_value: Mapping[str, ValueSensitivity] = field(
        default_factory=dict
    )  # with which `auto` weighs values
    # How much more a clipping error counts than a rounding error of its size. Neighbours' clipping
    # errors add up where rounding errors cancel, and large values tend to matter most.
    clip_penalty: float = 4

    def check(self, plan: Plan) -> None:
        rounded = [name for group in plan.groups for name in group.tensors]
        for name in self.given.keys() - rounded:
            raise QuantkitError(
                f"the recipe gives a range for {name!r}, which is no rounded activation."
                + (suggestion(name, rounded) or " encodings.json lists those.")
            )
        for group in plan.groups:
            names = [name for name in group.tensors if name in self.given]
            if len({self.given[name] for name in names}) > 1:
                raise QuantkitError(f"{names} share one encoding. Give them one range.")
