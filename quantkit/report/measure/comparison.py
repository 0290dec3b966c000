"""Compare two models from any tool, tensor by tensor, and find where they diverge."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from quantkit.arrays import Array, Feed, merged
from quantkit.engine.matching import OutputMatcher
from quantkit.engine.samples import Samples
from quantkit.engine.slices import ErrorSums
from quantkit.formatting import listed
from quantkit.graph.choices import following
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.table import Kind, Trait
from quantkit.graph.provenance import (
    AFTER_QUANTIZE,
    BEFORE_QUANTIZE,
    CLIPPED,
    Provenance,
    stored_factors,
    stored_provenance,
)
from quantkit.graph.queries import kind_of
from quantkit.graph.session import Session
from quantkit.quant.encoding import Encoding
from quantkit.report.findings import COLLAPSED_DB, holds_scores
from quantkit.run.records.common import Finding
from quantkit.run.records.results import Comparison, TensorGap

# Differences in the values that these operators discard are harmless, so their output is checked.
DISCARDING = (Kind.CLAMP, Kind.POINTWISE)
INSIDE_A_QUANTIZER = (BEFORE_QUANTIZE, CLIPPED, AFTER_QUANTIZE)  # the ends of such tensors' names

# Returns the tensors of the first and of the second model, for one feed.
PairReader = Callable[[Feed], tuple[Feed, Feed]]


def measure_gaps(
    network: Network,
    read_both: PairReader,
    samples: Samples,
    matcher: OutputMatcher,
) -> list[TensorGap]:
    """Measure the difference between the two models at each tensor that they share.

    `network` is the first model. `read_both` returns both models' tensors under its names.
    """
    concats = {node.output for node in network.nodes if node.op == "Concat"}
    by_channel = concats | network.outputs.keys()

    def compare(feed: Feed) -> dict[str, ErrorSums]:
        first, second = read_both(feed)
        outputs = [name for name in network.outputs if name in second]
        # A task needs all outputs, and a device may have dumped only some.
        usable = matcher if len(outputs) == len(network.outputs) else replace(matcher, task=None)
        expected, actual = usable.matched(_only(first, outputs), _only(second, outputs))
        first, second = first | expected, second | actual
        sums = {}
        for name in second:
            # Inner tensors with the same name but different shapes are unrelated.
            if name in network.outputs or first[name].shape == second[name].shape:
                sums[name] = ErrorSums.of(
                    first[name],
                    second[name],
                    by_channel=name in by_channel,
                    are_ids=name in matcher.ids,
                    row_axis=matcher.row_axis(name),
                )
        return sums

    totals = merged(samples.map(compare, "Comparing"))
    gaps = []
    for name in network.producer:
        if name in totals:
            node = _producer(network, name)
            gaps.append(TensorGap(**dict(totals[name].loss(name)), node=node.name, op=node.op))
    return gaps


def _only(tensors: Feed, names: Iterable[str]) -> Feed:
    return {name: tensors[name] for name in names}


def conclude(
    network: Network,
    gaps: Sequence[TensorGap],
    first: str,
    second: str,
    samples: int,
    min_sqnr_db: float,
) -> Comparison:
    """Find the first tensor whose SQNR is under `min_sqnr_db`, and summarize the comparison.

    `first` and `second` are the names of the two models.
    """
    by_name = {gap.name: gap for gap in gaps}
    outputs = [by_name[name] for name in network.outputs if name in by_name]
    checked = (gap for gap in gaps if not _is_checked_later(network, gap.name, by_name))
    divergence = next((gap for gap in checked if gap.worst_db < min_sqnr_db), None)
    summary = f"The models agree to {min_sqnr_db:g} dB or better in all tensors that they share."
    if divergence:
        summary = (
            f"The models diverge at {divergence.worst_place}, "
            f"made by {divergence.op} {divergence.node!r}: {divergence.level_text}."
        )
    if outputs:
        worst = min(outputs, key=lambda gap: gap.worst_db)
        summary += f" The worst output is {worst.worst_place}, with {worst.level_text}."
    return Comparison(
        first=first,
        second=second,
        samples=samples,
        min_sqnr_db=min_sqnr_db,
        summary=summary,
        parting=divergence.name if divergence else None,
        findings=list(_collapses(gaps, outputs, divergence)),
        outputs=outputs,
        tensors=list(gaps),
    )


def _producer(network: Network, name: str) -> Node:
    """Return the node that computes a tensor, looking through any Q and DQ nodes."""
    node = network.producer[name]
    while node.op in ("QuantizeLinear", "DequantizeLinear") and node.inputs[0] in network.producer:
        node = network.producer[node.inputs[0]]
    return node


def _is_checked_later(network: Network, name: str, gaps: Mapping[str, TensorGap]) -> bool:
    """Return whether only activations or MaxPool read the tensor, and a result is compared."""
    if _only_feeds_sigmoids(network, name, gaps):
        return True
    readers = network.readers[name]
    discards = [node for node in readers if kind_of(node) in DISCARDING or node.op == "MaxPool"]
    gated = [n for n in readers if n.op == "Mul" and any(d.output in n.inputs for d in discards)]
    if name in network.outputs or len(discards) + len(gated) < len(readers):
        return False
    return any(node.output in gaps for node in (*discards, *gated))


def _only_feeds_sigmoids(network: Network, name: str, gaps: Mapping[str, TensorGap]) -> bool:
    """Return whether these are logits, which are rearranged and then read by a compared Sigmoid."""
    pending, sigmoids = {name}, 0
    while pending:
        name = pending.pop()
        if name in network.outputs:
            return False
        for node in network.readers[name]:
            if node.has(Trait.LAYOUT):
                pending.update(node.outputs)
            elif node.op == "Sigmoid" and node.output in gaps:
                sigmoids += 1
            else:
                return False
    return sigmoids > 0


def _collapses(
    gaps: Sequence[TensorGap], outputs: Sequence[TensorGap], divergence: TensorGap | None
) -> Iterator[Finding]:
    """Yield a finding for each collapsed output, naming the Concat that caused it, if any."""

    def has_collapsed_slice(gap: TensorGap) -> bool:
        return gap.worst is not gap and gap.worst_db < COLLAPSED_DB < (gap.sqnr_db or 0)

    concats = [gap for gap in gaps if gap.op == "Concat" and has_collapsed_slice(gap)]
    collapsed = [gap for gap in outputs if gap.worst_db < COLLAPSED_DB]
    for output in collapsed:
        if concats and has_collapsed_slice(output):
            part = min(output.runs, key=lambda part: part.sqnr_db or 0)
            what = "scores" if holds_scores(part) else "small values"
            yield Finding(
                kind="mixed-scales",
                cause=f"The {what} of {output.name!r} collapsed at Concat {concats[0].node!r}, "
                "which joins them with far larger values under one scale.",
                evidence=f"The output has {output.sqnr_db:.1f} dB as a whole, but {part} have "
                f"{output.worst_db:.1f} dB. They are lost in {listed(c.node for c in concats)}.",
                mend="Leave that Concat and everything after it in float, as `quantkit calibrate` "
                "does, or cut the model before it with --outputs.",
            )
        else:
            yield Finding(
                kind="collapse",
                cause=f"Output {output.worst_place} collapsed.",
                evidence=f"It has {output.level_text}.",
                mend=f"Look at {divergence.op} {divergence.node!r} first." if divergence else "",
            )


# Read any ONNX model's tensors so that they can be compared with the original float model's.


def float_tensors(network: Network) -> list[str]:
    """Return the outputs, and each computed float tensor that is not part of a Q and DQ pair."""
    computed = [name for name in network.producer if name in network.live]
    dtypes = {name: network.tensors[name].dtype for name in computed}
    floats = [name for name, dtype in dtypes.items() if dtype is not None and dtype.kind == "f"]
    inner = [name for name in floats if not name.endswith(INSIDE_A_QUANTIZER)]
    outputs = [name for name in network.outputs if dtypes.get(name) is not None]
    return list(dict.fromkeys(inner + outputs))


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
        for name in self._factors.keys() & tensors.keys():
            tensors[name] = tensors[name] / self._factors[name]
        return _only(self._provenance.restored(tensors), self._names)


def encoding_of(network: Network, name: str) -> Encoding | None:
    """Return the encoding of an 8-bit tensor, converted to uint8, or None if it has none."""
    node = network.producer[_after_quantization(network, name)]
    scale, zero = (network.constants.get(node.input(index)) for index in (1, 2))
    if node.op != "DequantizeLinear" or scale is None or zero is None:
        return None
    if scale.size != 1 or zero.itemsize != 1:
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
