"""Read any ONNX model's tensors in the terms of the float model that it came from."""

from collections.abc import Iterable

from quantkit.graph.factors import stored_factors
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.graph.suffixes import AFTER_QUANTIZE, BEFORE_QUANTIZE
from quantkit.quant.encoding import Encoding
from quantkit.utils.arrays import Feed


def float_tensors(network: Network) -> list[str]:
    """The outputs, and each computed float tensor that is not part of a Q and DQ pair."""
    dtypes = {
        name: network.tensors[name].dtype for name in network.producer if name in network.live
    }
    inner = (name for name, dtype in dtypes.items() if dtype is not None and dtype.kind == "f")
    plain = [name for name in inner if not name.endswith((BEFORE_QUANTIZE, AFTER_QUANTIZE))]
    return list(
        dict.fromkeys([*plain, *(name for name in network.outputs if dtypes.get(name) is not None)])
    )


class TensorProbe:
    """Gives tensors as their readers see them: after rounding, and with equalization undone."""

    def __init__(
        self, network: Network, names: Iterable[str], undo: bool = True, provider: str = "cpu"
    ) -> None:
        self._places = {name: _after_quantization(network, name) for name in names}
        self._factors = stored_factors(network) if undo else {}
        self._session = Session(network.exposing(self._places.values()), False, provider)

    def read(self, feed: Feed) -> Feed:
        found = self._session.run(feed)
        tensors = {name: found[place] for name, place in self._places.items()}
        return tensors | {n: tensors[n] / f for n, f in self._factors.items() if n in tensors}


def encoding_of(network: Network, name: str) -> Encoding | None:
    """The encoding of a quantized model's 8-bit tensor, as uint8, if it has one."""
    node = network.producer[_after_quantization(network, name)]
    scale, zero = (network.constants.get(node.input(index)) for index in (1, 2))
    if node.op != "DequantizeLinear" or scale is None or zero is None or scale.size != 1:
        return None
    return Encoding(scale.item(), int(zero.item()) + 128 * (zero.dtype.kind == "i"))


def _after_quantization(network: Network, name: str) -> str:
    """Most tools leave a tensor's name with the value before its QuantizeLinear."""
    readers = network.readers[name]
    if name in network.outputs or not readers or any(n.op != "QuantizeLinear" for n in readers):
        return name
    after = (n.output for n in network.readers[readers[0].output] if n.op == "DequantizeLinear")
    return next(after, name)
