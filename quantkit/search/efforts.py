"""How much work each effort may spend."""

from dataclasses import dataclass

from quantkit.data.ration import Ration
from quantkit.refine.layer_fit import Care

ROUGH_SAMPLES = 16  # are enough to weigh whole channels


@dataclass(frozen=True)
class Effort:
    judged: int  # at most, of an eighth of the samples
    weighed: Ration
    refitted: Ration
    care: Care
    variants: int = 0  # of each image
    other_cautions: tuple[float, ...] = ()  # each is tried with a refit of its own


EFFORTS = {
    "balanced": Effort(
        judged=16,
        weighed=Ration(2**28, 24, 64),
        refitted=Ration(2**29, 24, 128),
        care=Care(rows=2**14, tries=32, tried_weights=2**17, own_grams=2**18),
    ),
    "max": Effort(
        judged=64,
        weighed=Ration(2**31, 24, 512),
        refitted=Ration(2**31, 24, 512),
        care=Care(rows=2**16, tries=96, tried_weights=2**20, own_grams=2**21),
        variants=3,
        other_cautions=(1, 8),
    ),
}
