"""export.json: the files of an export, and the checks that they passed."""

from quantkit.analysis.records.common import Check
from quantkit.utils.records import Record


class Export(Record):
    """True if every check passed. Stored as export.json."""

    version: int = 1
    format: str
    model_sha256: str  # of the run's model.quant.onnx
    files: list[str]
    checks: list[Check]
    notes: list[str]  # what was not checked, and what to do next

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks)
