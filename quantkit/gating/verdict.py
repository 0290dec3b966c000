"""Judge a run folder."""

from quantkit.analysis.records.common import Check
from quantkit.analysis.records.report import Report
from quantkit.errors import QuantkitError, located
from quantkit.gating.checks import check_baseline, check_limits
from quantkit.recipe import Limits
from quantkit.run.folder import model_digest
from quantkit.run.stored import StoredRun
from quantkit.utils.records import Record


class Verdict(Record):
    """True if every check passed."""

    passed: bool
    checks: list[Check]

    def __bool__(self) -> bool:
        return self.passed


def decide(
    run: StoredRun, limits: Limits, baseline: StoredRun | None, allow_calibration_samples: bool
) -> Verdict:
    report = _trusted(run, allow_calibration_samples)
    earlier = _trusted(baseline, allow_calibration_samples) if baseline else None
    with located(run.folder):
        checks = [
            *check_limits(report, limits),
            *(check_baseline(report, earlier) if earlier else ()),
        ]
    if not checks:
        raise QuantkitError("no limit was given. Give one, such as --min-sqnr 20, or a --baseline.")
    return Verdict(passed=all(check.passed for check in checks), checks=checks)


def _trusted(run: StoredRun, allow_calibration_samples: bool) -> Report:
    with located(run.folder):
        if run.report is None:
            raise QuantkitError("has no report. Calibrate without --no-report.")
        if model_digest(run.folder) != run.report.model_sha256:
            raise QuantkitError(
                f"{run.model_path.name} is not the model that the report measured. Calibrate again."
            )
        if run.report.samples.shared and not allow_calibration_samples:
            raise QuantkitError(
                "its report was made on calibration samples, which flatter the model. Calibrate "
                "with --eval-dataset or --holdout, or give --allow-calibration-samples."
            )
    return run.report
