"""Findings about the model and its encodings."""

from collections import Counter
from collections.abc import Iterator

from quantkit.analysis.findings.wording import (
    COLLAPSED_DB,
    accuracy_advice,
    keep_float_flags,
    most_sensitive,
)
from quantkit.analysis.records.common import Finding
from quantkit.analysis.records.report import Report
from quantkit.targets.float_reasons import BY_DESIGN
from quantkit.utils.records import or_lowest
from quantkit.utils.units import MOST_NAMED, listed

HARMFUL_DB = 25  # a layer whose effect is under this SQNR gets a finding
UNEVEN_SPREAD = 8  # the widest channel's range divided by the median channel's


def mixed_scales(report: Report) -> Iterator[Finding]:
    """Find outputs in which probabilities share one scale with much larger values."""
    for output in report.outputs:
        small = [part for part in output.runs if (part.low or 0) >= 0 and (part.high or 0) <= 1]
        if output.scale and small and output.scale > 1 / 32:
            part = min(small, key=lambda part: or_lowest(part.sqnr_db))
            yield Finding(
                kind="mixed-scales",
                cause=f"Output {output.name!r} holds probabilities and far larger values, such as "
                "pixels, under one scale.",
                evidence=f"Its scale is {output.scale:.3g}, so the SQNR of {part} "
                f"(0 to {part.high:.2g}) is {or_lowest(part.sqnr_db):.1f} dB.",
                mend="Cut the model before they are joined with --outputs, or use "
                f"{keep_float_flags([output.name])}",
            )


def uneven_channels(report: Report) -> Iterator[Finding]:
    """Find sensitive layers whose channels differ too much in range for one scale."""
    if report.grade == "close":
        return
    uneven = []
    for layer in report.ranking():
        spread = (layer.weight_spread if layer.weight_part > 0.5 else layer.activation_spread) or 1
        if spread >= UNEVEN_SPREAD and layer.share >= 0.05 and (layer.effect_db or 0) < HARMFUL_DB:
            uneven.append((layer, spread))
    if layers := [layer for layer, _ in uneven]:
        yield Finding(
            kind="uneven-channels",
            cause=f"The channels of {listed(layer.name for layer in layers)} differ too much in "
            "range for one scale.",
            evidence=f"The widest is up to {max(spread for _, spread in uneven):.0f} times the "
            f"median one, and {sum(layer.share for layer in layers):.0%} of the outputs' "
            "error arises there.",
            mend=accuracy_advice(report.effort, layers[:MOST_NAMED]),
        )


def heavy_clipping(report: Report) -> Iterator[Finding]:
    """Find sensitive layers whose error comes mainly from clipping."""
    layers = [
        layer
        for layer in report.ranking()
        if layer.clipping_effect_db is not None
        and layer.clipping_effect_db < HARMFUL_DB
        and layer.share >= 0.1
        and (layer.clipped_share or 0) > 0.005
        and layer.clipping_effect_db < (layer.activation_effect_db or 0) + 3
    ]
    if layers and report.grade != "close":
        worst = layers[0]
        fix = (
            "Use --observer minmax"
            if report.observer != "minmax"
            else "Add such samples to --dataset"
        )
        yield Finding(
            kind="clipping",
            cause=f"The range after {listed(layer.name for layer in layers)} is too narrow.",
            evidence=f"It clips {worst.clipped_share:.1%} of the values, which alone limits the "
            f"outputs to about {worst.clipping_effect_db:.0f} dB.",
            mend=f"{fix}, or widen that tensor's range in the recipe.",
        )


def lost_outputs(report: Report) -> Iterator[Finding]:
    """Report the worst output if it collapsed, or if the model is damaged."""
    collapsed = [output for output in report.outputs if output.worst_db < COLLAPSED_DB]
    if not collapsed and report.grade != "damaged":
        return
    worst = min(report.outputs, key=lambda out: out.worst_db)
    layers = most_sensitive(report.ranking())
    evidence = f"Its SQNR is {worst.worst_db:.1f} dB"
    if layers:
        share = sum(layer.share for layer in layers)
        evidence += f"; {share:.0%} of the error arises in {listed(layer.name for layer in layers)}"
    yield Finding(
        kind="collapse" if collapsed else "loss",
        cause=f"Output {worst.worst_place} {'collapsed' if collapsed else 'lost accuracy'}.",
        evidence=f"{evidence}.",
        mend=accuracy_advice(report.effort, layers),
    )


def left_in_float(report: Report) -> Iterator[Finding]:
    """Find operators in front of a layer that run in float, other than by design."""
    causes = [n for n in report.float_nodes if n.feeds_layers and n.float_kind not in BY_DESIGN]
    if causes:
        ops = ", ".join(f"{n} {op}" for op, n in Counter(node.op for node in causes).most_common())
        yield Finding(
            kind="float-operators",
            cause=f"Some operators stay in float, so the NPU must hand them to the CPU: {ops}.",
            evidence=f"The first is {causes[0].name!r}: {causes[0].float_reason}.",
            mend="Replace them with operators of the target, or cut before them with --outputs.",
        )
