"""export.json: the files of an export, and the results of its checks."""

from pydantic import Field

from quantkit.analysis.records.common import Check
from quantkit.utils.records import Record


class Export(Record):
    """The result of an export, stored as export.json. It is true if every check passed."""

    version: int = 1
    format: str
    model_sha256: str  # the digest of the run's model.quant.onnx
    files: list[str]
    checks: list[Check]
    notes: list[str]  # what was not checked, and what to do next
    digests: dict[str, str] = Field(default_factory=dict)  # of `files`; older exports have none

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks)
