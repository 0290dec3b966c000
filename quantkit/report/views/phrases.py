"""The figures and phrases that the terminal, Markdown and the HTML page share."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from quantkit.arrays import EXACT_DB
from quantkit.engine.losses import ChannelSlice, TensorLoss
from quantkit.formatting import MOST_NAMED, count_text, listed, size_text, tally
from quantkit.report.gate import Verdict, waiver_flag
from quantkit.run.records.common import Check, NodeState, Placement
from quantkit.run.records.report import (
    Fix,
    OutputLoss,
    PricedRewriteResult,
    Report,
    RewriteResult,
    SampleCounts,
    Sizes,
    StepTrial,
    TimeSlice,
    TrainedScalesResult,
)
from quantkit.tasks.results import MetricLoss, TaskLoss

LOSS_HEADERS = ["SQNR dB", "cosine", "worst error"]
SHARE_IN_8_BITS = "multiply-adds at the target's precision"


def figure(value: float | None, style: str = ".1f") -> str:
    """Format a number, or return a dash if it was not measured."""
    return "-" if value is None else format(value, style)


def loss_figures(loss: TensorLoss) -> list[str]:
    """Return the cells under `LOSS_HEADERS`. Class ids have only the share that is equal."""
    if loss.id_count:
        return [loss.level_text, "-", "-"]
    return [*slice_figures(loss), figure(loss.worst_error, ".3g")]


def slice_figures(loss: TensorLoss | ChannelSlice) -> list[str]:
    return [figure(loss.sqnr_db), figure(loss.cosine, ".5f")]


def range_figures(output: OutputLoss) -> list[str]:
    return [figure(output.clipped_share, ".3%"), *encoding(output.zero_point, output.scale)]


def encoding(zero_point: int | None, scale: float | None) -> list[str]:
    return [figure(zero_point, "d"), figure(scale, ".6g")]


def with_a_limit(checks: Sequence[Check]) -> list[Check]:
    """A check without a limit only repeats a reason of the decision."""
    return [check for check in checks if check.limit]


def other_fixes(report: Report) -> list[Fix]:
    """Return the fixes that no finding shows."""
    shown = {finding.command for finding in report.findings}
    return [fix for fix in report.fixes if fix.command not in shown]


def gate_decision(verdict: Verdict) -> str:
    """Give the decision that a gate started from, and the options that waived a part of it."""
    options = " and ".join(map(waiver_flag, verdict.overridden))
    return f"{verdict.verdict} Overridden by {options}." if options else verdict.verdict


def samples(counts: SampleCounts) -> str:
    calibration = str(counts.calibration)
    if counts.calibration_available:
        calibration += f" of {counts.calibration_available}"
    if counts.source == "calibration":
        return f"{calibration} for both calibration and report, so figures are optimistic"
    source = "held out" if counts.source == "held-out" else "of --eval-dataset"
    if counts.subset:
        source = f"of {counts.subset}"
    if counts.report_available:
        source = f"of the {counts.report_available} {source}"
    shared = f"; {counts.shared} of them are calibration samples too" if counts.shared else ""
    return f"{calibration} for calibration, {counts.report} {source} for this report{shared}"


def skipped(reasons: Sequence[str]) -> Sequence[str]:
    if len(reasons) <= MOST_NAMED:
        return reasons
    return [*reasons[:MOST_NAMED], f"{len(reasons) - MOST_NAMED} more, which the report lists"]


def sizes(files: Sizes) -> str:
    return f"{size_text(files.float_bytes)} to {size_text(files.quantized_bytes)}"


def fused(outputs: Sequence[TensorLoss]) -> str:
    figures = ", ".join(f"{out.name!r} {out.level_text}" for out in outputs)
    return f"where the compiler fuses layers with what follows, and quantizes less often: {figures}"


def layers(states: Sequence[NodeState]) -> str:
    counts = Counter(state.precision for state in states if not state.float_reason)
    commonest = max(counts, key=counts.__getitem__, default="integers")
    parts = [f"{counts.pop(commonest, 0)} of {len(states)} in {commonest}"]
    parts += [f"{count} in {precision}" for precision, count in counts.most_common()]
    if in_decode := sum(state.in_decode for state in states):
        parts.append(f"{in_decode} in the decode")
    return ", ".join(parts)


def float_nodes(states: Sequence[NodeState]) -> dict[str, list[str]]:
    """Return a line for each reason why nodes run in float, and one for the decode, by label."""
    by_reason = defaultdict(list)
    for state in states:
        if not state.in_decode:
            by_reason[state.float_reason].append(state)
    in_float = []
    for reason, nodes in by_reason.items():
        example = repr(nodes[0].name) + (", ..." if len(nodes) > 1 else "")
        in_float.append(f"{tally(node.op for node in nodes)} ({example}): {reason}")
    ops = tally(state.op for state in states if state.in_decode)
    decode = f"the chip has no float operators, so decode.onnx runs on the CPU after it: {ops}"
    return {"In float": in_float, "Decode": [decode] if ops else []}


def placement(where: Placement, has_decode: bool = False) -> str:
    """Say what the NPU does, in words that follow its name."""
    if not where.npu:
        return f"none; the CPU runs {count_text(where.operators, 'operator')}"
    count = where.operators - where.cpu_operators
    text = f"runs {count} of {count_text(where.operators, 'operator')}"
    if where.cpu_operators:
        text += f" ({share(count / where.operators)})"
    if where.npu_time_share is not None:
        text += f", {share(where.npu_time_share)} of the estimated time"
    times = {0: "never leaves it", 1: "leaves it once"}
    text += f"; the data {times.get(where.exits, f'leaves it {where.exits} times')}"
    return f"{text} before decode.onnx" if has_decode else text


def share(fraction: float | None) -> str:
    """Round down, so that only all of it is 100%."""
    return "-" if fraction is None else f"{math.floor(round(100 * fraction, 6))}%"


def cpu_rows(where: Placement) -> Iterator[list[str]]:
    """Yield the operators, their tensors and the reason, for each reason why the CPU runs some."""
    for reason in dict.fromkeys(each.reason for each in where.on_cpu):
        own = [each for each in where.on_cpu if each.reason == reason]
        tensors = dict.fromkeys(each.tensor for each in own)
        yield [tally(each.op for each in own), listed(tensors), reason]


def trade_off(report: Report) -> str:
    share = f"{report.share_in_8_bits:.1%} of the multiply-adds run at the target's precision"
    if not report.trade_off:
        return share
    tries = sum(point.measured for point in report.trade_off.points)
    verdict = "the cheapest that met the limits" if report.trade_off.met else "none met the limits"
    return f"{share}; of {count_text(tries, 'choice')} tried, {verdict} on calibration samples"


def over_time(time_slices: Sequence[TimeSlice]) -> Iterator[str]:
    for name in dict.fromkeys(time_slice.output for time_slice in time_slices):
        first, *_, last = (time_slice for time_slice in time_slices if time_slice.output == name)
        yield (
            f"{name!r}: {figure(first.sqnr_db)} dB at step 0, "
            f"{figure(last.sqnr_db)} dB at step {last.last_step}"
        )


def main_metrics(task: TaskLoss) -> list[str]:
    """Describe the first metric of each kind. Others, such as top-5, say nearly the same."""
    firsts: dict[tuple[str, bool], MetricLoss] = {}
    for metric in task.metrics:
        firsts.setdefault((metric.unit, metric.lower_is_better), metric)
    scope = {"all models": "The program's ", "this model": "With only this model quantized, "}
    return [scope.get(task.program or "", "") + metric_text(task, each) for each in firsts.values()]


def metric_text(task: TaskLoss, metric: MetricLoss) -> str:
    if metric.float_value is None and metric.quantized_value is None:
        return f"{metric.name}: cannot be measured on these samples"
    if task.against == "float" and metric.is_in_db:  # It drops from infinity.
        return f"{metric.name}: {figure(metric.quantized_value)} dB against the float model"
    before, after = metric.value_text(metric.float_value), metric.value_text(metric.quantized_value)
    change = (
        f"{after} against the float model" if task.against == "float" else f"{before} to {after}"
    )
    direction = "rise" if metric.lower_is_better else "drop"
    return f"{metric.name}: {change}, a {direction} of {metric.drop_text}"


def method(report: Report) -> dict[str, list[str]]:
    """Return a line for each rewrite of the graph and each step of the method, by label."""
    return {"Rewrite": list(map(_rewrite, report.rewrites)), "Step": list(map(_step, report.steps))}


def _rewrite(result: RewriteResult) -> str:
    facts = [f"{result.name} ({count_text(len(result.changed), 'change')})"]
    if result.sqnr_db == EXACT_DB:
        facts.append("outputs identical")
    elif result.sqnr_db is not None:
        facts.append(f"outputs within {result.worst_error:.1e} ({result.sqnr_db:.0f} dB)")
    if result.note:
        facts.append(result.note)
    if not result.kept:
        facts.append("undone")
    return ": ".join(facts)


def _step(trial: StepTrial) -> str:
    if trial.before_db is None or trial.after_db is None:
        return f"{trial.step}: {'kept' if trial.kept else 'not run'} ({trial.note})"
    change = f"{trial.before_db:.1f} to {trial.after_db:.1f} dB"
    note = f" ({trial.note})" if trial.note else ""
    return f"{trial.step}: {change}{note}, {'kept' if trial.kept else 'dropped'}"


def priced_rewrites(rewrites: Sequence[PricedRewriteResult]) -> Iterator[str]:
    """Yield one line for each kind of rewrite, and one for the total if there are several."""
    steps = dict.fromkeys(each.step for each in rewrites)
    for name in steps:
        own = [each for each in rewrites if each.step == name]
        places = f" at {listed(each.layer for each in own)}" if own[0].layer else ""
        changes = count_text(sum(each.count for each in own), "change")
        yield f"{name} ({changes}{places}): {_price(own)}"
    if len(steps) > 1:
        yield f"in all: {_price(rewrites)}"


def _price(rewrites: Sequence[PricedRewriteResult]) -> str:
    gain = sum(each.gain_db or 0 for each in rewrites)
    overhead = sum(each.overhead for each in rewrites)
    return f"{gain:+.1f} dB for {overhead:+.1f}% of the estimated time on the chip"


def trained_scales(result: TrainedScalesResult | None) -> list[str]:
    """Return a line with the counts, and one for each reason why scales were changed."""
    if result is None:
        return []
    by_reason: dict[str, list[str]] = {}
    for each in result.changed:
        by_reason.setdefault(each.reason, []).append(each.tensor)
    counts = (
        f"{count_text(result.kept, 'scale')} kept, {len(result.changed)} changed, "
        f"{result.calibrated} added. All figures compare with the given quantized model."
    )
    return [counts, *(f"{listed(names)}: {reason}" for reason, names in by_reason.items())]


RELATIONS = {
    "shared": "one encoding, so the integers can be passed on",
    "float": "in float on both sides",
    "converted": "the two sides differ, so the firmware must convert",
}


def changed_answers(report: Report) -> str:
    assert report.pipeline
    return f"{report.pipeline.changed_count} of {report.samples.report} differ from float's"


def differences(text: str, other: str) -> Iterator[tuple[str, bool]]:
    """Yield the parts of a text, each with whether the other text lacks its words."""
    words, others = (re.findall(r"\s+|\S+", each) for each in (text, other))
    for kind, start, end, *_ in SequenceMatcher(None, words, others, autojunk=False).get_opcodes():
        yield "".join(words[start:end]), kind != "equal"
