"""The base of all results that are stored as JSON."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


# What could not be measured is None, never NaN, which JSON cannot hold.
Measurement = Annotated[float | None, BeforeValidator(_finite)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


def or_lowest(figure: float | None) -> float:
    return -math.inf if figure is None else figure
