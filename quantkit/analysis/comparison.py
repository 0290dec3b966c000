"""Two models, whoever made them, tensor by tensor: where do they part?"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from quantkit.analysis.channel_slices import ErrorSums
from quantkit.analysis.findings.wording import COLLAPSED_DB
from quantkit.analysis.records.common import Finding
from quantkit.analysis.records.comparison import Comparison, TensorGap
from quantkit.data.samples import Samples
from quantkit.graph.network import Network, Node
from quantkit.graph.operators import Kind
from quantkit.graph.queries import kind_of
from quantkit.utils.arrays import Feed
from quantkit.utils.sums import merged
from quantkit.utils.units import listed

# What these discard may differ without harm, so a tensor is judged after them.
DISCARDING = (Kind.CLAMP, Kind.POINTWISE)


def measure_gaps(
    network: Network, both: Callable[[Feed], tuple[Feed, Feed]], samples: Samples
) -> list[TensorGap]:
    """`both` gives the tensors of the two models, under the names of `network`, the first."""
    joins = {node.output for node in network.nodes if node.op == "Concat"}
    by_channel = joins | network.outputs.keys()

    def compare(feed: Feed) -> dict[str, ErrorSums]:
        ours, theirs = both(feed)
        # Inner tensors of one name but two shapes have nothing to do with each other.
        names = [n for n in theirs if n in network.outputs or ours[n].shape == theirs[n].shape]
        return {name: ErrorSums.of(ours[name], theirs[name], name in by_channel) for name in names}

    totals = merged(samples.spread(compare, "Comparing"))
    makers = {name: _maker(network, name) for name in network.producer if name in totals}
    return [TensorGap(**dict(totals[n].loss(n)), node=m.name, op=m.op) for n, m in makers.items()]


def conclude(
    network: Network, gaps: Sequence[TensorGap], names: tuple[str, str], samples: int, least: float
) -> Comparison:
    by_name = {gap.name: gap for gap in gaps}
    outputs = [by_name[name] for name in network.outputs if name in by_name]
    judged = (gap for gap in gaps if not _is_judged_later(network, gap.name, by_name))
    parting = next((gap for gap in judged if gap.worst_db < least), None)
    summary = f"The two agree to {least:g} dB or better in all that they share."
    if parting:
        summary = (
            f"The two part at {parting.worst_place}, made by {parting.op} {parting.node!r}: "
            f"{parting.worst_db:.1f} dB."
        )
    if outputs:
        worst = min(outputs, key=lambda gap: gap.worst_db)
        summary += f" The worst output is {worst.worst_place}, with {worst.worst_db:.1f} dB."
    return Comparison(
        first=names[0],
        second=names[1],
        samples=samples,
        min_sqnr_db=least,
        summary=summary,
        parting=parting.name if parting else None,
        findings=list(_collapses(gaps, outputs, parting)),
        outputs=outputs,
        tensors=list(gaps),
    )


def _maker(network: Network, name: str) -> Node:
    node = network.producer[name]
    while node.op.endswith("uantizeLinear") and node.inputs[0] in network.producer:
        node = network.producer[node.inputs[0]]
    return node


def _is_judged_later(network: Network, name: str, gaps: Mapping[str, TensorGap]) -> bool:
    readers = network.readers[name]
    discards = [node for node in readers if kind_of(node) in DISCARDING or node.op == "MaxPool"]
    gated = [n for n in readers if n.op == "Mul" and any(d.output in n.inputs for d in discards)]
    if name in network.outputs or len(discards) + len(gated) < len(readers):
        return False
    return any(node.output in gaps for node in (*discards, *gated))


def _collapses(
    gaps: Sequence[TensorGap], outputs: Sequence[TensorGap], parting: TensorGap | None
) -> Iterator[Finding]:
    def lost_run(gap: TensorGap) -> bool:
        return gap.worst is not gap and gap.worst_db < COLLAPSED_DB < (gap.sqnr_db or 0)

    joins = [gap for gap in gaps if gap.op == "Concat" and lost_run(gap)]
    for output in (gap for gap in outputs if gap.worst_db < COLLAPSED_DB):
        if joins and lost_run(output):
            run = min(output.runs, key=lambda run: run.sqnr_db or 0)
            what = "scores" if (run.low or 0) >= 0 and (run.high or 0) <= 1 else "small values"
            yield Finding(
                kind="mixed-scales",
                cause=f"The {what} of {output.name!r} collapsed at Concat {joins[0].node!r}, which "
                "joins them with far larger values under one scale.",
                evidence=f"The output has {output.sqnr_db:.1f} dB as a whole, but {run} have "
                f"{output.worst_db:.1f} dB. They are lost in {listed(j.node for j in joins)}.",
                mend="Leave that Concat and all after it in float, as `quantkit calibrate` does, "
                "or cut the model before it with --outputs.",
            )
        else:
            yield Finding(
                kind="collapse",
                cause=f"Output {output.worst_place} collapsed.",
                evidence=f"Its SQNR is {output.worst_db:.1f} dB.",
                mend=f"Look at {parting.op} {parting.node!r} first." if parting else "",
            )
