"""The one-line verdict of a report."""

import math
from collections.abc import Sequence

from quantkit.analysis.records.report import Grade, OutputLoss
from quantkit.tasks.results import TaskLoss
from quantkit.utils.records import or_lowest

# For each grade: the minimum SQNR of the worst output, the maximum drop of a metric with labels
# (the low end of its interval), and the sentence.
GRADES: dict[Grade, tuple[float, float, str]] = {
    "close": (25, 1, "The quantized model is close to float."),
    "fair": (12, 3, "The quantized model has lost a little accuracy."),
    "damaged": (3, 20, "The quantized model is damaged; expect it to lose accuracy."),
    "ruined": (-math.inf, math.inf, "The quantized model is ruined; do not deploy it."),
}


def summarize(outputs: Sequence[OutputLoss], task: TaskLoss | None) -> tuple[Grade, str]:
    """Return the report's grade, and the sentences that explain it."""
    if not outputs:
        return "ruined", "The model has no numeric output to measure."
    for output in (output for output in outputs if not output.is_valid):
        return "ruined", f"The quantized model cannot be compared with float. {invalidity(output)}."
    worst = min(outputs, key=lambda output: output.worst_db)
    certain_drop = or_lowest(task.metrics[0].drop_low) if task and task.against == "labels" else 0
    grade = next(
        g for g, (db, drop, _) in GRADES.items() if worst.worst_db >= db and certain_drop <= drop
    )
    location = f"its worst output, {worst.worst_place}," if len(outputs) > 1 else worst.worst_place
    sentences = [
        GRADES[grade][2],
        f"The error in {location} is {10 ** (-worst.worst_db / 20):.1%} of the signal.",
    ]
    if task and certain_drop > 0:
        sentences.append(f"Its {task.metrics[0].name} drops by {task.metrics[0].drop:.1f} points.")
    return grade, " ".join(sentences)


def invalidity(output: OutputLoss) -> str:
    """Say why an output has no valid figures."""
    if output.non_finite_share:
        share = f"{output.non_finite_share:.2%}"
        return f"Output {output.name!r} is NaN or infinite in {share} of its values"
    return f"Output {output.name!r} changed its shape, or is no longer finite"
