"""Join the reports of a program's models into one, which the gate and `diff` read like any."""

from collections.abc import Mapping
from typing import Any

from quantkit.run.folder import joint_digest
from quantkit.run.records.common import Finding
from quantkit.run.records.report import Report, Sizes

NAMED_LISTS = ("outputs", "fused_outputs", "inputs", "layers", "float_nodes")
# The models' own reports have these.
PICTURES = ("histogram", "channels", "weight_histogram", "weight_channels")
LEFT_OUT = ("fixes", "worst_samples", "over_time", "rewrites", "steps", "priced_rewrites")
OF_THE_WHOLE = ("runtime",)  # the kinds of findings on which the decision depends


def joined_report(reports: Mapping[str, Report], **own: Any) -> Report:
    """Return the report of all models, without a decision. `own` are the program's own fields."""
    parts = list(reports.values())
    fields: dict[str, Any] = {key: [] for key in (*LEFT_OUT, "checks", "warnings")}
    for key in NAMED_LISTS:
        rows = ((model, row) for model, report in reports.items() for row in _rows(report, key))
        fields[key] = [
            row.model_copy(
                update=dict.fromkeys(set(PICTURES) & {*type(row).model_fields})
                | {"name": f"{model}/{row.name}"}
            )
            for model, row in rows
        ]
    if not any(part.fused_outputs for part in parts):
        fields["fused_outputs"] = []
    sizes = [part.sizes for part in parts]
    fields |= {
        "model": ", ".join(reports),
        "model_sha256": joint_digest(part.model_sha256 for part in parts),
        "source_sha256": {
            f"{model}/{file}": digest
            for model, report in reports.items()
            for file, digest in report.source_sha256.items()
        },
        "findings": [
            _of_model(finding, model)
            for model, report in reports.items()
            for finding in report.findings
            if finding.kind in OF_THE_WHOLE
        ],
        "share_in_8_bits": min(part.share_in_8_bits for part in parts),
        "sizes": Sizes(
            float_bytes=sum(each.float_bytes for each in sizes),
            quantized_bytes=sum(each.quantized_bytes for each in sizes),
        ),
    }
    nothing = dict.fromkeys(("decode", "placement", "trained_scales"))
    return parts[0].model_copy(update=fields | nothing | own)


def _rows(report: Report, key: str) -> list[Any]:
    """The fused outputs must pair with the outputs, also for a model that has none."""
    rows: list[Any] = getattr(report, key)
    return report.outputs if key == "fused_outputs" and not rows else rows


def _of_model(finding: Finding, model: str) -> Finding:
    return finding.model_copy(update={"cause": f"{model}: {finding.cause}"})
