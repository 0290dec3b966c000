"""Findings: each states a cause, its evidence and a fix. A healthy model has none."""

from quantkit.analysis.findings import decode, graph, outputs, samples
from quantkit.analysis.health import SampleHealth
from quantkit.analysis.records.common import Finding
from quantkit.analysis.records.report import Report


def find(report: Report, health: SampleHealth, has_float_operators: bool) -> list[Finding]:
    """Return the findings, causes first. A symptom that a cause explains is left out."""
    unseen = list(samples.unseen_values(report))
    causes = [
        *outputs.mixed_scales(report),
        *samples.wrong_normalization(report, health),
        *graph.uneven_channels(report),
        *(unseen or graph.heavy_clipping(report)),
    ]
    causes += outputs.collapsed_outputs(report)
    return [
        *(() if has_float_operators else decode.floats_on_chip(report.float_nodes)),
        *(causes or [*outputs.lost_accuracy(report), *outputs.changed_answers(report)]),
        *samples.poor_samples(report, health),
        *(graph.left_in_float(report) if has_float_operators else ()),
        *decode.layers_on_host(report),
    ]
