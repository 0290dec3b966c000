"""What is wrong with a run. Each finding states a cause, its evidence and a fix.

`find` lists the rules, and each rule is one function below it. `advice.py` adds the fixes that
have to be measured.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from quantkit.engine.losses import ChannelSlice
from quantkit.files.structured import or_lowest
from quantkit.formatting import MOST_NAMED, count_text, listed, tally
from quantkit.graph.operators.table import BY_DESIGN, FloatReason
from quantkit.recipe import Recipe
from quantkit.report.grades import GRADES, invalidity, is_healthy, is_notable, loses_little
from quantkit.run.records.common import Finding, NodeState
from quantkit.run.records.report import BY_VARIATION, LayerLoss, OutputLoss, Report, SampleHealth

FINDING_BELOW_DB = GRADES[
    "close"
].sqnr_db  # under this SQNR, an output or a layer may get a finding
COLLAPSED_DB = GRADES["damaged"].sqnr_db  # an output under this SQNR carries almost no signal
FEWEST_LEVELS = 32  # that a slice needs of its output's scale
FEWEST_FEATURE_LEVELS = 8  # that a feature needs of its input's scale
UNEVEN_SPREAD = 8  # the widest channel's range divided by the median channel's

FEWEST_SAMPLES = 16
POOR_SHARE = 0.05  # of the samples
UNSEEN_SHARE = 0.01  # of a tensor's values
# In trained networks, the first layer's signal-to-bias ratio is well within these bounds.
LOWEST_RATIO, HIGHEST_RATIO = 0.03, 20
BIASLESS_RATIO = 50  # if the later layers exceed this, the network has almost no biases

# These reasons come from other nodes, or from the types of inputs and indices.
NO_FLOAT_ARITHMETIC = (
    FloatReason.INTEGER_OPERATOR,
    FloatReason.TYPE_CONVERSION,
    FloatReason.MOVES_FLOATS,
)
OPTION_FIXES = {
    FloatReason.REQUESTED: "Remove them from --keep-float.",
    FloatReason.PROMOTED: "Remove --mixed-precision.",
}
MODEL_FIX = "Replace them with operators of the target, or cut before them with --outputs."


def find(report: Report, health: SampleHealth, recipe: Recipe) -> list[Finding]:
    """Return the findings, the most important first. A healthy model has none."""
    findings: list[Finding] = []
    if not report.chip_has_float:
        findings += floats_on_chip(report.float_nodes)
    if loses_little(report):
        findings += _wrong_normalization(report, health, recipe)
    else:
        findings += _causes_of_loss(report, health, recipe)
    findings += silent_outputs(report)
    findings += _poor_samples(report, health)
    if report.chip_has_float:
        findings += _left_in_float(report)
    findings += _layers_on_host(report)
    return findings


def _causes_of_loss(report: Report, health: SampleHealth, recipe: Recipe) -> list[Finding]:
    """A symptom that a cause explains is left out."""
    units = list(_unlike_units(report, health))
    causes = [
        *_mixed_scales(report),
        *_wrong_normalization(report, health, recipe),
        *_uneven_channels(report),
        *(units or list(_unseen_values(report)) or _heavy_clipping(report)),
        *_collapsed_outputs(report),
    ]
    return causes or [*_lost_accuracy(report), *_changed_answers(report)]


# The outputs


def _mixed_scales(report: Report) -> Iterator[Finding]:
    """Find outputs in which small values, such as probabilities, share a scale with large ones."""
    for output in report.outputs:
        if part := starved_slice(output):
            values = "small and far larger values"
            if holds_scores(part):
                values = "probabilities and far larger values, such as pixels,"
            yield Finding(
                kind="mixed-scales",
                cause=f"Output {output.name!r} holds {values} under one scale.",
                evidence=f"Its scale is {output.scale:.3g}, so the SQNR of {part} "
                f"({part.low:.2g} to {part.high:.2g}) is {or_lowest(part.sqnr_db):.1f} dB.",
                mend="If they are joined at the end, --outputs can cut the model before that.",
            )


def starved_slice(output: OutputLoss) -> ChannelSlice | None:
    """Return the worst slice to which the output's one scale leaves only a few levels."""
    starved = []
    for part in output.slices:
        width = (part.high or 0) - (part.low or 0)
        has_few_levels = output.scale and width < FEWEST_LEVELS * output.scale
        if has_few_levels and or_lowest(part.sqnr_db) < FINDING_BELOW_DB:
            starved.append(part)
    return min(starved, key=lambda part: or_lowest(part.sqnr_db), default=None)


def holds_scores(part: ChannelSlice) -> bool:
    return (part.low or 0) >= 0 and (part.high or 0) <= 1


def _collapsed_outputs(report: Report) -> Iterator[Finding]:
    """Name the outputs that carry almost no signal, the worst first."""
    is_low = any(output.judged_db < GRADES["fair"].sqnr_db for output in report.outputs)
    if is_low and is_healthy(report.grade, report.task):
        return  # The task's metric held, so the lost values are those that it ignores.
    collapsed = sorted(filter(_sign_of_collapse, report.outputs), key=lambda out: out.judged_db)
    for output in collapsed[:MOST_NAMED]:
        yield Finding(
            kind="collapse",
            cause=f"Output {output.worst_place} collapsed.",
            evidence=f"{_sign_of_collapse(output)}{_where_it_arises(report)}.",
            mend="",
        )


def _sign_of_collapse(output: OutputLoss) -> str | None:
    if not output.is_valid:
        return invalidity(output)
    if output.is_constant:
        return "It is the same for all samples, unlike in float"
    if output.levels and output.judged_db < FINDING_BELOW_DB:
        return f"It has only {count_text(output.levels, 'different value')}"
    return _level(output) if output.judged_db < COLLAPSED_DB else None


def _lost_accuracy(report: Report) -> Iterator[Finding]:
    """Say where the error arises, in a model that lost accuracy."""
    if report.outputs and not is_healthy(report.grade, report.task):
        worst = min(report.outputs, key=lambda output: output.judged_db)
        yield Finding(
            kind="loss",
            cause=f"Output {worst.worst_place} lost accuracy.",
            evidence=f"{_level(worst)}{_where_it_arises(report)}.",
            mend="",
        )


def _changed_answers(report: Report) -> Iterator[Finding]:
    """Explain a drop against the float model's own answers, in a model that looks healthy."""
    task = report.task
    if task and is_notable(task) and is_healthy(report.grade, task):
        metric = task.metrics[0]
        yield Finding(
            kind="changed-answers",
            cause=f"{metric.name} drops by {metric.drop:.2f}, with float's answers as the truth.",
            evidence="The real loss is usually smaller, because an answer near a threshold also "
            f"changes for the better{_where_it_arises(report)}.",
            mend="Give --labels to measure the real loss.",
        )


def _level(output: OutputLoss) -> str:
    if output.id_count:
        return f"It has {output.level_text}"
    measured_on = BY_VARIATION if output.is_judged_by_variation else ""
    return f"Its SQNR is {output.judged_db:.1f} dB{measured_on}"


def _where_it_arises(report: Report) -> str:
    """Name the first few layers that have at least a quarter of the top layer's error."""
    ranking = report.ranking()
    if not ranking:
        return ""
    layers = [layer for layer in ranking[:MOST_NAMED] if layer.share >= ranking[0].share / 4]
    share = sum(layer.share for layer in layers)
    return f"; {share:.0%} of the error arises in {listed(layer.name for layer in layers)}"


# The layers


def _uneven_channels(report: Report) -> Iterator[Finding]:
    """Find sensitive layers whose channels differ too much in range for one scale."""
    layers = [layer for layer in report.ranking() if _suffers_from_spread(layer)]
    share = sum(layer.share for layer in layers)
    # In a model that looks healthy, they are worth a finding only if they make most of the error.
    least_share = 0.5 if is_healthy(report.grade, report.task) else 0
    if share > least_share:
        yield Finding(
            kind="uneven-channels",
            cause=f"The channels of {listed(layer.name for layer in layers)} differ too much in "
            "range for one scale.",
            evidence=f"The widest is up to {max(map(_spread, layers)):.0f} times the median one, "
            f"and {share:.0%} of the outputs' error arises there.",
            mend="",
        )


def _suffers_from_spread(layer: LayerLoss) -> bool:
    is_harmful = layer.share >= 0.05 and (layer.effect_db or 0) < FINDING_BELOW_DB
    return is_harmful and _spread(layer) >= UNEVEN_SPREAD


def _spread(layer: LayerLoss) -> float:
    """Return the spread of the weight or of the activations, whichever cause more of the error."""
    return (layer.weight_spread if layer.weight_part > 0.5 else layer.activation_spread) or 1


def _heavy_clipping(report: Report) -> Iterator[Finding]:
    """Find sensitive layers whose error comes mainly from clipping."""
    layers = [layer for layer in report.ranking() if _suffers_from_clipping(layer)]
    if layers:
        worst = layers[0]
        yield Finding(
            kind="clipping",
            cause=f"The range after {listed(layer.name for layer in layers)} is too narrow.",
            evidence=f"It clips {worst.clipped_share:.1%} of the values, which alone limits the "
            f"outputs to about {worst.clipping_effect_db:.0f} dB.",
            mend="If the recipe gives that range, widen it.",
        )


def _suffers_from_clipping(layer: LayerLoss) -> bool:
    if layer.clipping_effect_db is None:
        return False
    is_harmful = layer.share >= 0.1 and layer.clipping_effect_db < FINDING_BELOW_DB
    is_main_cause = layer.clipping_effect_db < (layer.activation_effect_db or 0) + 3
    return is_harmful and is_main_cause and (layer.clipped_share or 0) > 0.005


# The samples and their preprocessing


def _feeding_fix(report: Report, recipe: Recipe) -> str | None:
    """Say how to mend inputs for which --mean and --std do nothing."""
    options = [recipe, *map(recipe.preprocessing, recipe.inputs)]
    if report.task and report.task.program:
        return "Make the program prepare this model's inputs as training did"
    if any(each.describes_audio for each in options):
        return "Give the front end used in training, with --preset or --audio"
    return "Make --preprocess prepare the inputs as training did" if recipe.preprocess else None


def _wrong_normalization(report: Report, health: SampleHealth, recipe: Recipe) -> Iterator[Finding]:
    """Find signs that the inputs are not normalized as they were in training."""
    other_fix = _feeding_fix(report, recipe)
    fix = other_fix or "Give the --mean, --std and --color used in training, for 0-255 pixels"
    first, *later = health.signal_to_bias or [1.0]
    deep_ratio = median(later[len(later) // 2 :] or [math.inf])
    is_small = 0 < first < LOWEST_RATIO
    is_large = first > HIGHEST_RATIO and deep_ratio < min(first, BIASLESS_RATIO)
    if is_small or is_large:
        size = "small" if is_small else "large"
        example = "" if other_fix else f", such as --mean 0 --std {1 if is_small else 255}"
        yield Finding(
            kind="normalization",
            cause=f"The inputs look wrongly normalized: far too {size}.",
            evidence=f"The first layer's signal is {first:.3g} times as large as its biases; "
            "in most trained networks the two are similar.",
            mend=f"{fix}{example}.",
        )
    elif report.task and report.task.against == "labels" and report.task.is_in_points:
        metric = report.task.metrics[0]
        if metric.float_value is not None and report.task.score(metric.float_value) < 2:
            yield Finding(
                kind="normalization",
                cause="The float model itself fails, so its inputs or the labels are wrong.",
                evidence=f"Its {metric.name} is {metric.float_value:.1f}.",
                mend=f"{fix}, and check --labels.",
            )


def _unlike_units(report: Report, health: SampleHealth) -> Iterator[Finding]:
    """Find an input that makes most of the error, because its features differ widely in range."""
    for row in report.inputs:
        levels = health.narrowest_features.get(row.name, 1) * 2 ** (row.bits or 8)
        if row.share > 0.5 and levels < FEWEST_FEATURE_LEVELS:
            yield Finding(
                kind="unlike-units",
                cause=f"The features of {row.name!r} differ too much in range for one scale.",
                evidence=f"The narrowest spans {levels:.2g} steps, and {row.share:.0%} of the "
                "outputs' error arises there.",
                mend="Standardize each feature in the firmware, and not in the model.",
            )


def _unseen_values(report: Report) -> Iterator[Finding]:
    """Find evaluation values that are clipped because calibration saw none so large."""
    rows = [*report.inputs, *report.layers]
    layers = [layer for layer in rows if (layer.unseen_share or 0) > UNSEEN_SHARE]
    if any((layer.clipped_share or 0) > UNSEEN_SHARE for layer in layers):
        worst = max(layers, key=lambda layer: layer.unseen_share or 0)
        yield Finding(
            kind="unseen-values",
            cause="The evaluation samples go outside the calibrated ranges.",
            evidence=f"At {worst.name!r}, {worst.unseen_share:.1%} of their values lie beyond any "
            "that calibration saw.",
            mend="Add samples like them to --dataset.",
        )


def silent_outputs(report: Report) -> Iterator[Finding]:
    """Find the outputs that the samples did not excite. A program is judged by its answers."""
    if report.pipeline and report.pipeline.has_one_answer:
        yield Finding(
            kind="silent-outputs",
            cause="The float program gives the same answer for every sample.",
            evidence="So no loss may show there.",
            mend="Add samples that change it, to --dataset and to --eval-dataset.",
        )
    if report.task and report.task.program:
        return
    if names := [output.name for output in report.outputs if output.never_varied]:
        yield Finding(
            kind="silent-outputs",
            cause=f"The float model gives the same {listed(names)} for every sample.",
            evidence="So no loss can show there.",
            mend="Add samples that change it, to --dataset and to --eval-dataset.",
        )
    if names := [out.name for out in report.outputs if out.never_fires and not out.never_varied]:
        yield Finding(
            kind="silent-outputs",
            cause=f"The quantized scores in {listed(names)} can never pass 0.5.",
            evidence="Their range ends below that, because no calibration sample made them fire.",
            mend="Add positive samples to --dataset.",
        )


def _poor_samples(report: Report, health: SampleHealth) -> Iterator[Finding]:
    """Find too few, duplicate or blank calibration samples."""

    def finding(kind: str, cause: str, names: Sequence[str]) -> Finding:
        evidence = f"This applies to {len(names)} of {health.checked}: {listed(names)}."
        mend = "Replace them in --dataset with varied, real ones."
        return Finding(kind=kind, cause=cause, evidence=evidence, mend=mend)

    if report.samples.calibration < FEWEST_SAMPLES:
        yield Finding(
            kind="few-samples",
            cause="There are too few samples for the ranges to fit new data.",
            evidence=f"Calibration had {report.samples.calibration}.",
            mend="Give --dataset 64 or more.",
        )
    if len(health.duplicates) > POOR_SHARE * health.checked:
        yield finding("duplicate-samples", "Samples are repeated.", health.duplicates)
    if len(health.blank) > POOR_SHARE * health.checked:
        yield finding("blank-samples", "Samples are blank.", health.blank)


# The operators that stay in float


def floats_on_chip(float_nodes: Sequence[NodeState]) -> Iterator[Finding]:
    """Find the float operators that the decode cannot take, for a chip that has none."""
    nodes = [n for n in float_nodes if not n.in_decode and n.float_kind not in NO_FLOAT_ARITHMETIC]
    if nodes:
        first = min(nodes, key=lambda node: node.float_kind is FloatReason.FLOAT_NEIGHBOURS)
        kinds = {node.float_kind for node in nodes}
        yield Finding(
            kind="float-operators",
            cause="The chip has no float operators, so it cannot run those that remain in its "
            f"model: {tally(node.op for node in nodes)}.",
            evidence="A decode can take only what follows the last quantized layer. "
            f"The first is {first.name!r}: {first.float_reason}.",
            mend=next((fix for kind, fix in OPTION_FIXES.items() if kind in kinds), MODEL_FIX),
        )


def _left_in_float(report: Report) -> Iterator[Finding]:
    """Find operators in front of a layer that run in float, other than by design."""
    nodes = [n for n in report.float_nodes if n.feeds_layers and n.float_kind not in BY_DESIGN]
    if nodes:
        ops = tally(node.op for node in nodes)
        on_cpu = {each.tensor for each in report.placement.on_cpu} if report.placement else set()
        is_handed_over = on_cpu.issuperset(node.output for node in nodes)
        result = ", so the NPU must hand them to the CPU" if is_handed_over else ""
        yield Finding(
            kind="float-operators",
            cause=f"Some operators stay in float{result}: {ops}.",
            evidence=f"The first is {nodes[0].name!r}: {nodes[0].float_reason}.",
            mend=MODEL_FIX,
        )


def _layers_on_host(report: Report) -> Iterator[Finding]:
    """Find the layers that the decode took, because they cannot run in integers."""
    layers = [n for n in report.float_layers() if n.in_decode and n.float_kind not in OPTION_FIXES]
    if layers:
        yield Finding(
            kind="layers-in-decode",
            cause=f"decode.onnx holds {count_text(len(layers), 'layer')}, which the CPU must run.",
            evidence=f"The first is {layers[0].name!r}: {layers[0].float_reason}. The chip does "
            f"{report.share_in_8_bits:.1%} of the multiply-adds.",
            mend="If that is too slow, replace them with operators of the target.",
        )
