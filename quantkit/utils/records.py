"""The base class of all results that are stored as JSON."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


# A value that could not be measured is None, because JSON cannot hold NaN.
Measurement = Annotated[float | None, BeforeValidator(_finite)]


class Record(BaseModel):
    """An immutable result that can be stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def or_lowest(value: float | None) -> float:
    """Return the value, or minus infinity if it is None."""
    return -math.inf if value is None else value
