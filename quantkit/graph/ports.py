"""Give a model the ports of another version of it, which a converter has changed."""

from collections.abc import Collection
from dataclasses import replace

from onnx.helper import np_dtype_to_tensor_dtype

from quantkit.errors import QuantkitError
from quantkit.formatting import shape_text
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.network import Network, Tensor

CHANNEL_MOVES = ([0, 2, 3, 1], [0, 3, 1, 2])  # to NHWC, and to NCHW
OWN = "__as_stored"  # the end of the name of a port that has become an inner tensor


def with_ports_of(first: Network, second: Network) -> Network:
    """Return `second` with the names, types and layouts of the ports of `first`. Both are traced.

    Ports are paired by name, or else by their order. Both must have the same number of inputs.
    """
    inputs, outputs = _pairs(first.inputs, second.inputs), _pairs(first.outputs, second.outputs)
    new, changed = NetworkBuilder(second), {}
    new.reserved.update(first.tensors)
    for wanted, name in (inputs | outputs).items():
        if wanted != name or first.tensors[wanted] != second.tensors[name]:
            changed[name] = name + OWN
            # An inner tensor may have the name, as in front of a QUANTIZE.
            changed.setdefault(wanted, wanted + OWN)
    for wanted, name in inputs.items():
        if name in changed:
            _convert(new, wanted, first.tensors[wanted], changed[name], second.tensors[name])
    for node in second.nodes:
        new.add(node.renamed(changed))
    for wanted, name in outputs.items():
        if name in changed:
            _convert(new, changed[name], second.tensors[name], wanted, first.tensors[wanted])
    declared = {name: first.inputs[name] for name in inputs}
    unpaired = (changed.get(name, name) for name in second.outputs if name not in outputs.values())
    return replace(new.result(), inputs=declared).with_outputs([*outputs, *unpaired])


def _pairs(first: Collection[str], second: Collection[str]) -> dict[str, str]:
    if shared := {name: name for name in first if name in second}:
        first, second = ([name for name in each if name not in shared] for each in (first, second))
    return shared | (dict(zip(first, second, strict=True)) if len(first) == len(second) else {})


def _convert(new: NetworkBuilder, source: str, old: Tensor, result: str, wanted: Tensor) -> None:
    if old.sizes is not None and wanted.sizes is not None and old.sizes != wanted.sizes:
        moves = CHANNEL_MOVES if old.rank == 4 else ()
        fitting = [move for move in moves if tuple(old.sizes[a] for a in move) == wanted.sizes]
        if not fitting:
            raise QuantkitError(
                f"{source.removesuffix(OWN)!r} is {shape_text(old.shape)}, but the other model's "
                f"{result.removesuffix(OWN)!r} is {shape_text(wanted.shape)}. "
                "Give two versions of the same model."
            )
        source = new.op("Transpose", source, perm=fitting[0])
    if wanted.dtype and wanted.dtype != old.dtype:
        source = new.op("Cast", source, to=np_dtype_to_tensor_dtype(wanted.dtype))
    new.op("Identity", source, output=result)
