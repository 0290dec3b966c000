"""What the user should do: the fixes in a report's findings, and the next command after a run.

`fixes.py` measures which options help. This file puts them into words and commands.
"""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from pathlib import Path

from quantkit.data.inputs import DEFAULT_MEAN, DEFAULT_STD
from quantkit.recipe import Recipe
from quantkit.report.grades import grade_of_drop, grade_of_sqnr, is_notable
from quantkit.run.folder import FIX, RECIPE, REPORT_PAGE
from quantkit.run.records.common import Finding
from quantkit.run.records.report import Fix, Report
from quantkit.run.stored import StoredRun

# The findings that options of `calibrate` can fix. The others need other samples or another model.
FIXABLE = ("mixed-scales", "uneven-channels", "clipping", "collapse", "loss")
OF_THE_SAMPLES = ("normalization", "unseen-values")  # The user must remove these causes first.
ONLY_RANGES = Finding(
    kind="effort",
    cause="--effort fast only chooses ranges.",
    evidence="It does not equalize channels or reconstruct layers.",
    mend="",
)
UNFIT = ("damaged", "ruined")
SEE_THE_PAGE = "The report's page shows where the error arises."


@dataclass(frozen=True)
class Gain:
    """What a change gains in dB: in the mean, and in each output's worst slice."""

    mean: float
    by_output: Mapping[str, float]


@dataclass(frozen=True)
class TestedFix:
    """A change of the options that helped on calibration samples."""

    observer: str | None
    keep_float: Sequence[str]
    gain: Gain
    samples: int
    share_in_8_bits: float
    overhead: float


class NoFix(Enum):
    """The reason why there is no fix."""

    NOT_NEEDED = auto()
    NOT_FIXABLE = auto()  # no finding is one that options can fix
    NO_FLOAT = auto()
    NOTHING_TO_FREE = auto()
    NO_GAIN = auto()


Advice = Sequence[TestedFix] | NoFix

_ONLY_MORE_PRECISION = (
    "Only more precision in most layers can help, for which --mixed-precision searches."
)
_WHY_NO_FIX = {
    NoFix.NOT_FIXABLE: "",
    NoFix.NO_FLOAT: "The target runs nothing in float, so its arithmetic is the limit.",
    NoFix.NOTHING_TO_FREE: f"No small part of the model causes the error. {_ONLY_MORE_PRECISION}",
    NoFix.NO_GAIN: "Keeping the most sensitive tensors in float was tried, and gained under 1 dB. "
    + _ONLY_MORE_PRECISION,
}


@dataclass(frozen=True)
class NextStep:
    """What to do after a run, in words that lead to the commands."""

    text: str
    commands: Sequence[str] = ()


def with_advice(report: Report, advice: Advice, recipe: Recipe) -> Report:
    """Return the report with the best fix in its first fixable finding. Later ones refer to it."""
    if advice is NoFix.NOT_NEEDED:
        return report
    fixes = [_described(fix, report, recipe) for fix in _best_first(advice)]
    findings = list(report.findings)
    if _needs_more_effort(report, recipe):
        fixes.insert(0, _default_effort(report, recipe))
        if not any(finding.kind in (*FIXABLE, *OF_THE_SAMPLES) for finding in findings):
            findings.insert(0, ONLY_RANGES)

    text, command = "", None
    if fixes:
        text, command = fixes[0].text, fixes[0].command
    elif isinstance(advice, NoFix):
        text = _WHY_NO_FIX[advice]
    for index, finding in enumerate(findings):
        if finding.kind in (*FIXABLE, ONLY_RANGES.kind):
            mend = " ".join(filter(None, [finding.mend, text, command]))
            findings[index] = finding.model_copy(update={"mend": mend, "command": command})
            text, command = "See the fix above.", None
    return report.model_copy(update={"findings": findings, "fixes": fixes})


def _best_first(advice: Advice) -> list[TestedFix]:
    return [] if isinstance(advice, NoFix) else sorted(advice, key=lambda fix: -fix.gain.mean)


def _needs_more_effort(report: Report, recipe: Recipe) -> bool:
    """That fix comes before all others, unless an output needs more scales: no effort adds one."""
    kinds = {finding.kind for finding in report.findings}
    return recipe.effort == "fast" and "mixed-scales" not in kinds


def _default_effort(report: Report, recipe: Recipe) -> Fix:
    """This fix is not tried, because that takes a whole calibration."""
    options = ["--effort=balanced"]
    return Fix(
        options=options,
        command=_calibrate_command(recipe, options),
        text="--effort balanced, the default, usually gains the most. It was not tried:",
        samples=0,
        gain_db=None,
        share_in_8_bits=report.share_in_8_bits,
        overhead=0,
    )


def _described(tested: TestedFix, report: Report, recipe: Recipe) -> Fix:
    options = [f"--observer={tested.observer}"] if tested.observer else []
    options += [f"--keep-float={pattern}" for pattern in _float_patterns(tested, recipe)]
    gain = f"This gains {tested.gain.mean:.1f} dB on {tested.samples} calibration samples"
    if _stays_unfit(report, tested.gain):
        gain += ", but the model would still be unfit"
    return Fix(
        options=options,
        command=_calibrate_command(recipe, options),
        text=f"{gain}. It leaves {tested.share_in_8_bits:.0%} of the work at the target's "
        f"precision, and adds about {max(tested.overhead, 0):.0f}% to the time on the chip:",
        samples=tested.samples,
        gain_db=tested.gain.mean,
        share_in_8_bits=tested.share_in_8_bits,
        overhead=tested.overhead,
    )


def _float_patterns(tested: TestedFix, recipe: Recipe) -> tuple[str, ...]:
    """The flag replaces the recipe's patterns, so they are repeated. A `?` matches a name's `*`."""
    if not tested.keep_float:
        return ()
    return (*recipe.keep_float, *(name.replace("*", "?") for name in tested.keep_float))


def _stays_unfit(report: Report, gain: Gain) -> bool:
    """Estimate whether the model would still be damaged. A drop shrinks about as the error does."""
    if report.grade not in UNFIT:
        return False
    valid = [output for output in report.outputs if output.is_valid]
    levels = [output.judged_db + gain.by_output.get(output.name, 0) for output in valid]
    if levels and grade_of_sqnr(min(levels)) in UNFIT:
        return True
    if not (report.task and is_notable(report.task)):
        return False
    drop = (report.task.metrics[0].drop or 0) * 10 ** (-gain.mean / 20)
    return grade_of_drop(report.task, drop) in UNFIT


def fixed_recipe(recipe: Recipe, report: Report, advice: Advice, input_count: int) -> Recipe | None:
    """Return the recipe of the next run, if flags cannot say it, or would be too many."""
    if not _is_repeatable(recipe):
        return None
    if report.assumed_inputs:
        assumed = {"mean": (DEFAULT_MEAN,), "std": (DEFAULT_STD,)}
        for name in report.assumed_inputs:
            recipe = recipe.with_input_options(name, assumed)
        return recipe if input_count > 1 else None
    tested = _best_first(advice)
    if not tested or _needs_more_effort(report, recipe):
        return None
    patterns = _float_patterns(tested[0], recipe)
    return recipe.model_copy(update={"keep_float": patterns}) if patterns else None


def next_step(run: StoredRun, report: Report) -> NextStep:
    """Wrong inputs come first, then a measured fix, then whatever else stands in the way."""
    recipe = run.recipe.model_copy(update={"out": run.folder})
    reasons = {reason.kind: reason for reason in report.reasons}
    if reason := reasons.get("assumed-preprocessing"):
        text = f"{reason.fix} If the assumed values are the right ones, confirm them:"
        return NextStep(text, [_fix_command(recipe, ["--mean=0", "--std=255"])])
    for reason in report.reasons:
        if reason.kind in ("float-operators", "silent-outputs", "float-model-changed"):
            return NextStep(reason.fix)
    for finding in report.findings:
        if finding.kind in OF_THE_SAMPLES:
            return NextStep(finding.mend)
    if report.pipeline and is_notable(report.task):
        return _for_pipeline(run, recipe, report)
    if report.fixes:
        return _try_and_compare(report.fixes[0], recipe)
    if "calibration-samples" in reasons and report.samples.source == "calibration":
        count = report.samples.report // 4
        if count and report.decision != "do not ship":
            text = "Give more samples, or hold some of these out for the report:"
            return NextStep(text, [_calibrate_command(recipe, [f"--holdout={count}"])])
    if report.blockers:
        return NextStep(report.blockers[0].fix or _first_advice(report))
    for check in report.checks:
        if not check.judged:
            return NextStep(f"The {check.name} cannot be judged: {check.found}.")
        if not check.passed:
            return NextStep(f"A limit is not met. {SEE_THE_PAGE}")
    return _export_or_gate(run, report)


def _for_pipeline(run: StoredRun, recipe: Recipe, report: Report) -> NextStep:
    """Point to the model that costs the most. No fix was tried, since each runs the program."""
    assert report.pipeline and report.task  # noqa: PT018
    worst = max(report.pipeline.models, key=lambda model: model.alone.drop or 0).name
    text = f"{worst} costs the most, and {run.folder / worst / REPORT_PAGE} shows where."
    promotions = run.encodings.target.usable_promotions
    if recipe.effort == "fast":
        options = ["--effort=balanced"]
    elif promotions and not recipe.mixed_precision:
        limit = 1 if report.task.is_in_points else (report.task.metrics[0].drop or 0) / 3
        limit = limit if recipe.max_drop is None else recipe.max_drop
        options = [f"--mixed-precision={promotions[0]}", f"--max-drop={limit:.2g}"]
    else:
        return NextStep(text)
    return NextStep(f"{text} Try this:", [_calibrate_command(recipe, options)])


def _try_and_compare(fix: Fix, recipe: Recipe) -> NextStep:
    commands = [_fix_command(recipe, fix.options)]
    if _is_repeatable(recipe):
        old, new = _as_argument(recipe.out), _as_argument(_next_folder(recipe.out))
        commands.append(f"quantkit diff {old} {new}")
    return NextStep(fix.text or "Try this:", commands)


def _export_or_gate(run: StoredRun, report: Report) -> NextStep:
    folder, target = _as_argument(run.folder), run.encodings.target
    if target.export:
        text = "build the file for the device:"
        command = f"quantkit export {folder} --format={target.export}"
    elif report.pipeline:
        text = "keep later versions as good, in CI:"
        command = f"quantkit gate NEW --baseline={folder}"
    else:
        text = "keep later versions as good, in CI:"
        lowest = min(60, *(output.worst_db for output in report.worse_outputs()))
        command = f"quantkit gate {folder} --min-sqnr={math.floor(lowest) - 1}"

    advice = "" if report.decision == "ship" else report.reasons[0].fix
    if report.grade == "damaged" and not advice:
        advice = _first_advice(report)
    if advice:
        return NextStep(f"{advice} If you accept the result, {text}", [command])
    if report.decision != "ship":
        return NextStep(f"If you accept this loss, {text}", [command])
    return NextStep(text[0].upper() + text[1:], [command])


def _first_advice(report: Report) -> str:
    return next((finding.advice for finding in report.findings if finding.advice), SEE_THE_PAGE)


def _fix_command(recipe: Recipe, options: Sequence[str]) -> str:
    """The run holds the next recipe itself where these flags would not do."""
    if (recipe.out / FIX).exists():
        return _calibrate_command(recipe, [], FIX)
    return _calibrate_command(recipe, options)


def _calibrate_command(recipe: Recipe, options: Sequence[str], file: str = RECIPE) -> str:
    """Return the command that repeats a run with these `--flag=value`, into a new folder.

    If no command can repeat it, return only the options.
    """
    words = []
    if _is_repeatable(recipe):
        words += ["quantkit", "calibrate", "--recipe", _as_argument(recipe.out / file)]
        words += ["--out", _as_argument(_next_folder(recipe.out))]
    for option in options:
        flag, _, value = option.partition("=")
        words.append(f"{flag}={shlex.quote(value)}")
    return " ".join(words)


def _is_repeatable(recipe: Recipe) -> bool:
    """A model or samples that were given in Python are not in the stored recipe."""
    has_files = recipe.models and all("model" in own for own in recipe.models.values())
    return bool(recipe.dataset and (recipe.model or has_files))


def _next_folder(out: Path) -> Path:
    """Return a name beside the run folder that is not in use, such as quantkit-out-2."""
    stem = re.sub(r"-\d{1,2}$", "", out.name)
    folders = (out.parent / f"{stem}-{number}" for number in count(2))
    return next(folder for folder in folders if folder != out and not folder.exists())


def _as_argument(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
