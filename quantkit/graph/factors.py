"""Equalization factors, as they travel in a model's metadata.

An equalized tensor keeps its name, but holds its old values times its factors.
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
    tensors: list[str]
    shape: list[int]  # in which the factors broadcast to each of the tensors
    factors: list[float]


_STORED = TypeAdapter(list[Scaling])


def scalings(factors: Mapping[str, Array]) -> list[Scaling]:
    alike = defaultdict(list)
    for name, values in factors.items():
        alike[values.shape, tuple(values.ravel().tolist())].append(name)
    return [
        Scaling(tensors=n, shape=list(shape), factors=list(v)) for (shape, v), n in alike.items()
    ]


def stored_factors(network: Network) -> dict[str, Array]:
    try:
        return {
            name: np.reshape(scaling.factors, scaling.shape)
            for item in network.header.metadata_props
            if item.key == KEY
            for scaling in _STORED.validate_json(item.value)
            for name in scaling.tensors
        }
    except (ValidationError, ValueError) as error:
        raise QuantkitError(f"the model's {KEY} metadata is damaged. Calibrate again.") from error


def with_factors(network: Network, factors: Mapping[str, Array]) -> Network:
    """These multiply any that the model has from an earlier equalization."""
    if not factors:
        return network
    total = stored_factors(network)
    total |= {name: values * total.get(name, 1) for name, values in factors.items()}
    return network.with_metadata(KEY, _STORED.dump_json(scalings(total)).decode())
