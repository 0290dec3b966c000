"""Findings: each names a cause, its evidence, and a mend. A healthy model gets none."""

from quantkit.analysis.findings import graph, samples
from quantkit.analysis.health import SampleHealth
from quantkit.analysis.records import Finding
from quantkit.analysis.report import Report


def find(report: Report, health: SampleHealth) -> list[Finding]:
    """Causes come before their symptoms."""
    return [
        *graph.mixed_scales(report),
        *samples.wrong_normalization(report, health),
        *graph.uneven_channels(report),
        *samples.unseen_values(report),
        *graph.heavy_clipping(report),
        *graph.lost_outputs(report),
        *samples.poor_samples(report, health),
        *graph.left_in_float(report),
    ]
