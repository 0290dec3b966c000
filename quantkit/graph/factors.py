"""Equalization factors, stored in a model's metadata.

An equalized tensor keeps its name, but holds its original values multiplied by its factors.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from quantkit.errors import QuantkitError
from quantkit.graph.network import Network
from quantkit.utils.arrays import Array

KEY = "quantkit.equalization.v1"


class Scaling(BaseModel):
    """Equalization factors, and the tensors that are multiplied by them."""

    tensors: list[str]
    shape: list[int]  # the shape in which the factors broadcast to each of the tensors
    factors: list[float]


_SCALINGS_JSON = TypeAdapter(list[Scaling])


def scalings(factors: Mapping[str, Array]) -> list[Scaling]:
    """Group the tensors that have the same factors."""
    names_by_factors = defaultdict(list)
    for name, values in factors.items():
        names_by_factors[values.shape, tuple(values.ravel().tolist())].append(name)
    return [
        Scaling(tensors=n, shape=list(shape), factors=list(v))
        for (shape, v), n in names_by_factors.items()
    ]


def stored_factors(network: Network) -> dict[str, Array]:
    """Return the factors of each equalized tensor, from the network's metadata."""
    try:
        return {
            name: np.reshape(scaling.factors, scaling.shape)
            for item in network.header.metadata_props
            if item.key == KEY
            for scaling in _SCALINGS_JSON.validate_json(item.value)
            for name in scaling.tensors
        }
    except (ValidationError, ValueError) as error:
        raise QuantkitError(f"the model's {KEY} metadata is damaged. Calibrate again.") from error


def with_factors(network: Network, factors: Mapping[str, Array]) -> Network:
    """Store the factors in the metadata, multiplied by any from an earlier equalization."""
    if not factors:
        return network
    total = stored_factors(network)
    total |= {name: values * total.get(name, 1) for name, values in factors.items()}
    return network.with_metadata(KEY, _SCALINGS_JSON.dump_json(scalings(total)).decode())
