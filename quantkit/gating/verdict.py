"""Decide whether a run folder passes the gate."""

from quantkit.analysis.records.common import Check
from quantkit.analysis.records.report import Report
from quantkit.errors import QuantkitError, located
from quantkit.gating.checks import check_baseline, check_limits
from quantkit.recipe import Limits
from quantkit.run.folder import model_digest
from quantkit.run.stored import StoredRun
from quantkit.utils.records import Record


class Verdict(Record):
    """The result of the gate. It is true in a condition if every check passed."""

    passed: bool
    checks: list[Check]

    def __bool__(self) -> bool:
        return self.passed


def decide(
    run: StoredRun, limits: Limits, baseline: StoredRun | None, allow_calibration_samples: bool
) -> Verdict:
    """Check a run against the limits and the baseline. Raise an error if nothing was checked."""
    report = _verified_report(run, allow_calibration_samples)
    baseline_report = _verified_report(baseline, allow_calibration_samples) if baseline else None
    with located(run.folder):
        checks = [
            *check_limits(report, limits),
            *(check_baseline(report, baseline_report) if baseline_report else ()),
        ]
    if not checks:
        raise QuantkitError("no limit was given. Give one, such as --min-sqnr 20, or a --baseline.")
    return Verdict(passed=all(check.passed for check in checks), checks=checks)


def _verified_report(run: StoredRun, allow_calibration_samples: bool) -> Report:
    """Return the run's report, or raise an error if it is not valid evidence for the model."""
    with located(run.folder):
        if run.report is None:
            raise QuantkitError("has no report. Calibrate without --no-report.")
        if model_digest(run.folder) != run.report.model_sha256:
            raise QuantkitError(
                f"{run.model_path.name} is not the model that the report measured. Calibrate again."
            )
        if run.report.samples.shared and not allow_calibration_samples:
            raise QuantkitError(
                "its report was made on calibration samples, so its figures are too optimistic. "
                "Calibrate with --eval-dataset or --holdout, or give --allow-calibration-samples."
            )
    return run.report
