"""Read any ONNX model's tensors so that they can be compared with the original float model's."""

from collections.abc import Collection, Iterable
from itertools import chain

import numpy as np

from quantkit.graph.choices import following
from quantkit.graph.factors import stored_factors
from quantkit.graph.network import Network
from quantkit.graph.provenance import Provenance, stored_provenance
from quantkit.graph.session import Session
from quantkit.graph.suffixes import AFTER_QUANTIZE, BEFORE_QUANTIZE, CLIPPED
from quantkit.quant.encoding import Encoding
from quantkit.utils.arrays import Array, Feed


def float_tensors(network: Network) -> list[str]:
    """Return the outputs, and each computed float tensor that is not part of a Q and DQ pair."""
    dtypes = {
        name: network.tensors[name].dtype for name in network.producer if name in network.live
    }
    inner = (name for name, dtype in dtypes.items() if dtype is not None and dtype.kind == "f")
    plain = [
        name for name in inner if not name.endswith((BEFORE_QUANTIZE, CLIPPED, AFTER_QUANTIZE))
    ]
    return list(
        dict.fromkeys([*plain, *(name for name in network.outputs if dtypes.get(name) is not None)])
    )


def comparable_tensors(network: Network) -> list[str]:
    """Return the float tensors under the names in the user's model, so split ones as a whole."""
    provenance = stored_provenance(network)
    names = dict.fromkeys(float_tensors(network))
    parts = provenance.parts()
    wholes = [name for name in parts if names.keys() >= set(parts[name])]
    dropped = {*provenance.incomparable, *chain(*parts.values())}
    return [name for name in (*names, *wholes) if name not in dropped]


class TensorProbe:
    """Reads tensors as their consumers see them: after quantization, with all rewrites undone."""

    def __init__(
        self,
        network: Network,
        names: Iterable[str],
        undo: bool = True,
        provider: str = "cpu",
        follows: Collection[str] = (),
    ) -> None:
        """The feeds must also hold the choices that the model `follows`."""
        self._names = list(names)
        self._provenance = stored_provenance(network) if undo else Provenance()
        parts = self._provenance.parts()
        stored = (part for name in self._names for part in parts.get(name, [name]))
        self._probed_names = {name: _after_quantization(network, name) for name in stored}
        self._factors = stored_factors(network) if undo else {}
        probed = following(network, follows).with_outputs(self._probed_names.values())
        self._session = Session(probed, False, provider)

    def read(self, feed: Feed) -> Feed:
        values = self._session.run(feed)
        tensors = {name: values[probed] for name, probed in self._probed_names.items()}
        tensors |= {n: tensors[n] / f for n, f in self._factors.items() if n in tensors}
        restored = self._provenance.restored(tensors)
        return {name: restored[name] for name in self._names}


def encoding_of(network: Network, name: str) -> Encoding | None:
    """Return the encoding of an 8-bit tensor, converted to uint8, or None if it has none."""
    node = network.producer[_after_quantization(network, name)]
    scale, zero = (network.constants.get(node.input(index)) for index in (1, 2))
    if node.op != "DequantizeLinear" or scale is None or zero is None or scale.size != 1:
        return None
    if zero.itemsize != 1:
        return None
    return Encoding(scale.item(), int(as_uint8(zero).item()))


def as_uint8(integers: Array) -> Array:
    """Move 8-bit integers into the range of uint8, so that a dump's signedness does not matter."""
    return np.asarray(integers.astype(int) - np.iinfo(integers.dtype).min)


def _after_quantization(network: Network, name: str) -> str:
    """Return the name of a tensor's dequantized value.

    Most tools keep the original name on the value before the QuantizeLinear.
    """
    readers = network.readers[name]
    if name in network.inputs and name + CLIPPED in network.producer:
        return name + AFTER_QUANTIZE
    if name in network.outputs or not readers or any(n.op != "QuantizeLinear" for n in readers):
        return name
    after = (n.output for n in network.readers[readers[0].output] if n.op == "DequantizeLinear")
    return next(after, name)
