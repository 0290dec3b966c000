"""Findings: each names a cause, its evidence, and a mend. A healthy model gets none."""

from quantkit.analysis.findings import graph, samples
from quantkit.analysis.health import SampleHealth
from quantkit.analysis.records.common import Finding
from quantkit.analysis.records.report import Report


def find(report: Report, health: SampleHealth) -> list[Finding]:
    """Causes come first. A symptom that one of them explains is left out."""
    unseen = list(samples.unseen_values(report))
    causes = [
        *graph.mixed_scales(report),
        *samples.wrong_normalization(report, health),
        *graph.uneven_channels(report),
        *(unseen or graph.heavy_clipping(report)),
    ]
    return [
        *causes,
        *(found for found in graph.lost_outputs(report) if found.kind == "collapse" or not causes),
        *samples.poor_samples(report, health),
        *graph.left_in_float(report),
    ]
