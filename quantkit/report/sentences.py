"""The sentence for each reason that the planner and the methods return."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from quantkit.graph.operators.table import FloatReason
from quantkit.methods.trained_scales import Fate, ScaleFate
from quantkit.methods.trials import FEWEST_SAMPLES_TO_SELECT, Trial, TrialNote
from quantkit.quant.encoding import Encodings
from quantkit.run.records.report import ChangedScale, OutputLoss, StepTrial, TrainedScalesResult
from quantkit.targets.plan import FusedOp, Plan

_FLOAT_REASONS = {
    FloatReason.REQUESTED: "kept in float on request",
    FloatReason.PROMOTED: "promoted to float, to meet the limits",
    FloatReason.RESIDUAL_SUM: "a residual sum, kept in the precision of the normalization after it",
    FloatReason.RECURRENT_STATE: "a recurrent state, whose small updates would be rounded away",
    FloatReason.DECODING: (
        "decoding after the last layer, where one scale may not hold both pixels and scores"
    ),
    FloatReason.NOT_FINITE: "its values are not finite, or represent infinity",
    FloatReason.EMPTY: "its input is empty in every sample, so no range is known",
    FloatReason.SHAPE_ARITHMETIC: "shape arithmetic",
    FloatReason.COMPUTES_PARAMETER: "it computes another operator's parameter, which must be exact",
    FloatReason.FLOAT_NEIGHBOURS: "all its neighbours run in float",
    FloatReason.MOVES_FLOATS: "it only moves values that are in float",
    FloatReason.UNSUPPORTED: "the target does not run {} in integers",
    FloatReason.COMPUTED_WEIGHT: "its weight or bias is computed at run time",
    FloatReason.ACTIVATION_PRODUCT: "the target runs a product of two activations in float",
    FloatReason.NOT_FLOAT32: "it works on {}, not float32",
    FloatReason.INTEGER_OPERATOR: "it works on integers or booleans",
    FloatReason.TYPE_CONVERSION: "it only converts a type",
    FloatReason.NORMALIZATION: "a normalization needs the range of floats inside",
    FloatReason.WIDE_RANGE: "its values can span more than one scale holds",
    FloatReason.DISCONTINUOUS: "quantizing its input would make its result jump",
    FloatReason.COORDINATES: "it works on angles or coordinates, which must stay precise",
    FloatReason.RECURRENT: "it keeps a state, in which quantization errors would add up",
    FloatReason.COMPOSITE: "it is several operators in one, with no place to quantize between them",
    FloatReason.DYNAMIC_INDEXING: "it indexes by other tensors, which NPUs leave to the CPU",
    FloatReason.CONTROL_FLOW: "control flow is not quantized, nor is what is inside it",
    FloatReason.NOT_TENSORS: "it works on sequences, optionals or text",
    FloatReason.GENERATOR: "it generates values",
    FloatReason.ALREADY_QUANTIZED: "it is already quantized",
    FloatReason.DEPRECATED: "newer opsets replace it with Resize",
    FloatReason.UNKNOWN_OPERATOR: "quantkit has no integer rule for {}",
}
_TRIAL_NOTES = {
    TrialNote.SKIPPED: "skipped on request",
    TrialNote.TOO_FEW_SAMPLES: f"fewer than {FEWEST_SAMPLES_TO_SELECT} samples",
    TrialNote.NO_FREE_CHANNEL: "no channel can be scaled freely",
    TrialNote.NOT_EQUIVALENT: "changed the result",
    TrialNote.NEEDS_AUTO_OBSERVER: "only for --observer auto",
    TrialNote.OVER_BUDGET: "it costs more than --max-overhead allows",
    TrialNote.HELPED_LATER: "it helps together with a later step",
    TrialNote.LOST_LATER: "a later step did better without it",
    TrialNote.WORSE_BY_TASK: "--effort fast is clearly better by the task's metric",
    TrialNote.FLOAT_WEIGHTS: "weights in float",
}
_CHANGED_SCALES = {
    Fate.NOT_ROUNDED: "the target fuses it with a neighbour, or leaves it in float",
    Fate.NARROWED: "it keeps its scale, but the target lacks a few of its integers, such as -128",
    Fate.PER_CHANNEL: "it has a scale for each channel, and the target has one for the tensor",
    Fate.OTHER_TYPE: "the target's integers cannot have its scale and zero point",
    Fate.PRESCRIBED: "the target prescribes its scale",
    Fate.SHARED: "it shares one scale with a neighbour",
    Fate.RECALIBRATED: "calibrating all tensors again came closer to the given model",
}


def trained_scales(fates: Sequence[ScaleFate], own_loss: OutputLoss | None) -> TrainedScalesResult:
    """Count the scales that were kept, and give the reason for each that was not."""
    counts = Counter(each.fate for each in fates)
    changed = [each for each in fates if each.fate in _CHANGED_SCALES]
    return TrainedScalesResult(
        kept=counts[Fate.KEPT],
        calibrated=counts[Fate.NONE_GIVEN],
        changed=[ChangedScale(tensor=x.tensor, reason=_CHANGED_SCALES[x.fate]) for x in changed],
        own_loss=own_loss,
    )


def float_reason_text(fused_op: FusedOp) -> str | None:
    """Return why a fused op runs in float, or None if it is quantized."""
    if fused_op.float_reason is None:
        return None
    return _FLOAT_REASONS[fused_op.float_reason].format(fused_op.float_subject or "an unknown type")


def float_tensor_reasons(plan: Plan, encodings: Encodings) -> dict[str, str]:
    """Return the reason for each computed tensor that has no encoding."""
    reasons: dict[str, str] = {}
    for fused_op in plan.fused_ops:
        reason = "the target quantizes only the inputs of layers"
        if plan.quantizes_all:
            reason = f"inside one operator with {fused_op.nodes[-1]}"
        for node in fused_op.nodes:
            names = [name for name in node.outputs if name not in encodings.tensors]
            reasons |= dict.fromkeys(names, float_reason_text(fused_op) or reason)
    return reasons


def step_trial(trial: Trial) -> StepTrial:
    """Convert a trial to the report's record, with its note as text."""
    return StepTrial(**asdict(trial) | {"note": _TRIAL_NOTES[trial.note] if trial.note else ""})
