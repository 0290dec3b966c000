"""Join the decision about a run with the checks of its limits."""

from collections.abc import Iterator, Sequence

from quantkit.analysis.records.common import Check
from quantkit.analysis.records.decision import Decided, Reason
from quantkit.recipe import Limits

# The reasons that a user may waive, each with its option.
WAIVERS = {
    "assumed-preprocessing": "allow_assumed_preprocessing",
    "calibration-samples": "allow_calibration_samples",
    "silent-outputs": "allow_silent_outputs",
}


class Verdict(Decided):
    """The result of the gate. It is true in a condition if every check passed."""

    passed: bool
    checks: list[Check]
    overridden: Sequence[str] = ()  # the kinds of the reasons that an option waived
    warnings: Sequence[str] = ()

    def __bool__(self) -> bool:
        return self.passed


def verdict_of(decided: Decided, checks: Sequence[Check], limits: Limits) -> Verdict:
    """Put a check in front for each reason under which no limit can be met."""
    waived = [reason for reason in decided.blockers if _is_waived(reason, limits)]
    blockers = [reason for reason in decided.blockers if reason not in waived]
    if any(reason.decision == "not measured" for reason in blockers):
        checks = [each.model_copy(update={"passed": False, "judged": False}) for each in checks]
    checks = [*_as_checks(blockers), *checks]
    return Verdict(
        decision=decided.decision,
        reasons=decided.reasons,
        passed=all(check.passed for check in checks),
        checks=checks,
        overridden=list(dict.fromkeys(reason.kind for reason in waived)),
    )


def why_unjudged(verdict: Verdict) -> str | None:
    """Say what is missing, if the run has neither passed nor been shown to fail."""
    unjudged = [check for check in verdict.checks if not check.judged]
    if verdict or any(check.judged and not check.passed for check in verdict.checks):
        return None
    missing = [check.found for check in unjudged if check.name == "not measured"]
    if missing:
        return f"not measured. {' '.join(missing)}"
    return " ".join(f"the {check.name} cannot be judged: {check.found}." for check in unjudged)


def waiver_flag(kind: str) -> str:
    return f"--{WAIVERS[kind].replace('_', '-')}"


def _is_waived(reason: Reason, limits: Limits) -> bool:
    return reason.kind in WAIVERS and getattr(limits, WAIVERS[reason.kind])


def _as_checks(reasons: Sequence[Reason]) -> Iterator[Check]:
    for reason in reasons:
        waiver = f"Or give {waiver_flag(reason.kind)}." if reason.kind in WAIVERS else ""
        yield Check(
            name=reason.decision,
            passed=False,
            judged=reason.decision == "do not ship",
            found=" ".join(filter(None, [reason.text, reason.fix, waiver])),
            limit="",
        )
