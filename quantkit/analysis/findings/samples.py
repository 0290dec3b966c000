"""Findings about the samples and their preprocessing."""

import math
from collections.abc import Iterator
from statistics import median

from quantkit.analysis.health import SampleHealth
from quantkit.analysis.records.common import Finding
from quantkit.analysis.records.report import Report
from quantkit.utils.units import listed

FEWEST_SAMPLES = 16
POOR_SHARE = 0.05
UNSEEN_SHARE = 0.01
# In trained networks, the first layer's swing over its bias lies well within these.
WEAKEST_DRIVE, STRONGEST_DRIVE = 0.03, 20
BIASLESS_DRIVE = 50  # where the later layers have more, the network has hardly any biases


def wrong_normalization(report: Report, health: SampleHealth) -> Iterator[Finding]:
    mend = "Give the --mean, --std and --color of training, on 0-255 pixels"
    first, *later = health.drives or [1.0]
    usual = median(later[len(later) // 2 :] or [math.inf])
    weak = 0 < first < WEAKEST_DRIVE
    if weak or (first > STRONGEST_DRIVE and usual < min(first, BIASLESS_DRIVE)):
        yield Finding(
            kind="normalization",
            cause=f"The inputs look wrongly normalized: far too {'small' if weak else 'large'}.",
            evidence=f"They move the first layer {first:.3g} times as far as its biases do; "
            "in most trained networks the two are alike.",
            mend=f"{mend}, such as --mean 0 --std {1 if weak else 255}.",
        )
    elif report.task and report.task.against == "labels":
        metric = report.task.metrics[0]
        if metric.float_value is not None and 0 <= metric.float_value < 2:
            yield Finding(
                kind="normalization",
                cause="The float model itself fails, so its inputs or the labels are wrong.",
                evidence=f"Its {metric.name} is {metric.float_value:.1f}.",
                mend=f"{mend}, and check --labels.",
            )


def unseen_values(report: Report) -> Iterator[Finding]:
    layers = [x for x in (*report.inputs, *report.layers) if (x.unseen_share or 0) > UNSEEN_SHARE]
    harmed = any((x.clipped_share or 0) > UNSEEN_SHARE for x in layers)
    if harmed and report.grade != "close":
        worst = max(layers, key=lambda layer: layer.unseen_share or 0)
        yield Finding(
            kind="unseen-values",
            cause="The evaluation samples go outside the calibrated ranges.",
            evidence=f"At {worst.name!r}, {worst.unseen_share:.1%} of their values lie beyond any "
            "that calibration saw.",
            mend="Add samples like them to --dataset.",
        )


def poor_samples(report: Report, health: SampleHealth) -> Iterator[Finding]:
    if (count := report.samples.calibration) < FEWEST_SAMPLES:
        yield Finding(
            kind="few-samples",
            cause="There are too few samples for the ranges to hold on new data.",
            evidence=f"Calibration had {count}.",
            mend="Give --dataset 64 or more.",
        )
    for kind, names, cause in (
        ("duplicate-samples", health.duplicates, "Samples are repeated."),
        ("blank-samples", health.blank, "Samples are blank."),
    ):
        if len(names) > POOR_SHARE * health.checked:
            yield Finding(
                kind=kind,
                cause=cause,
                evidence=f"That holds for {len(names)} of {health.checked}: {listed(names)}.",
                mend="Replace them in --dataset with varied, real ones.",
            )
