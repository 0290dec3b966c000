"""Judge a board's answer to the golden inputs. `benchmarks/on_arm.py` measures these limits."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from quantkit.arrays import Array, Difference, Feed
from quantkit.backends.checks import ENOUGH_DB, ONE_SAMPLE_DB, Agreement, PartAgreement, Reference

# For the mean error of several. A right kernel may be less exact in every sample:
# XNNPACK's for uint8 on a Cortex-A53 cost up to 3.1 dB.
MEAN_TOLERANCE_DB = 4
# Two sums of n absolute errors differ by up to about CHANCE_DB / sqrt(n) by chance.
CHANCE_DB = 25
# An error is set against what changes between the samples, and not against a constant such as the
# place of an anchor. But float16 rounds that constant too, so this share of it counts.
CONSTANT_SHARE = 0.1


@np.errstate(all="ignore")  # A wrong answer may hold any value.
def judged_parts(
    golden: Reference, expected: Sequence[Feed], actual: Sequence[Feed]
) -> list[PartAgreement]:
    """Return the figure of each output that is nearest to its limit, or furthest under it."""
    parts = golden.agreement(expected, ONE_SAMPLE_DB).worst_parts(golden.decoded(actual))
    if golden.decode:  # The decode may discard, on these few inputs, an output that is ruined.
        of_chip = Agreement(golden.float_outputs, expected, tolerance_db=ENOUGH_DB / 2)
        parts += [part for part in of_chip.worst_parts(actual) if part.margin_db < 0]
    if len(actual) > 1:
        parts += _by_mean_errors(golden, expected, actual)
    outputs = dict.fromkeys(part.output for part in parts)
    groups = ([part for part in parts if part.output == name] for name in outputs)
    return [min(group, key=lambda part: part.margin_db) for group in groups]


def _by_mean_errors(
    golden: Reference, expected: Sequence[Feed], actual: Sequence[Feed]
) -> Iterator[PartAgreement]:
    """Compare the mean absolute errors of the chip's outputs.

    A few large errors dominate a sum of squares, and they change with each rounding. The mean is
    steadier, so its limit can be narrow enough to show a fault in one layer.
    """
    for name in _fixed_outputs(golden, expected):
        floats, correct, found = (_stack(s, name) for s in (golden.float_outputs, expected, actual))
        signal = max(_total(floats - floats.mean(axis=0)), CONSTANT_SHARE * _total(floats))
        errors = correct - floats
        chance = CHANCE_DB * np.linalg.norm(errors) / _total(errors) if errors.any() else 0
        spread = math.hypot(ONE_SAMPLE_DB / math.sqrt(len(actual)), chance)
        yield PartAgreement(
            output=name,
            place=f"{name!r}, by the mean error",
            sqnr_db=Difference(signal**2, _total(found - floats) ** 2).sqnr_db,
            reference_db=Difference(signal**2, _total(errors) ** 2).sqnr_db,
            tolerance_db=max(MEAN_TOLERANCE_DB, spread),
        )


def _fixed_outputs(golden: Reference, expected: Sequence[Feed]) -> Iterator[str]:
    """Yield the outputs in which a position always means the same: no ids, and no chosen rows."""
    matcher = golden.matcher
    if not golden.decode and matcher.task and matcher.task.lists_objects:
        return
    for name, array in expected[0].items():
        is_chosen = name in matcher.ids or matcher.row_axis(name) is not None
        has_one_shape = len({each[name].shape for each in (*golden.float_outputs, *expected)}) == 1
        if array.dtype.kind == "f" and has_one_shape and not is_chosen:
            yield name


def _stack(samples: Sequence[Feed], name: str) -> Array:
    values = np.stack([each[name] for each in samples], dtype=np.float32)
    return np.where(np.isfinite(values), values, 0)


def _total(values: Array) -> float:
    return float(np.abs(values).sum(dtype=float))
