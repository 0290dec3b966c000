"""What calibrating and observing both start from: the model, the samples, the prepared graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantkit.data.index import Dataset
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.graph.load import is_quantized
from quantkit.graph.network import Network
from quantkit.graph.proof import Witness
from quantkit.parallel import Executor
from quantkit.pipeline.opening import describe_inputs, model_path, open_model
from quantkit.pipeline.preparing import Prepared, exemptions, make_witness, prepared
from quantkit.pipeline.sampling import (
    Split,
    preflight,
    read_samples,
    thread_count,
    warn_of_preprocessing,
)
from quantkit.recipe import Recipe
from quantkit.runtime import find_provider
from quantkit.targets.plan import Wishes
from quantkit.targets.refusals import refusals
from quantkit.targets.target import Target


@dataclass(frozen=True)
class Start:
    recipe: Recipe
    target: Target
    original: Network
    inputs: Sequence[Input]
    samples: Split
    witness: Witness
    warnings: list[str]

    @cached_property
    def ready(self) -> Prepared:
        ready = prepared(self.original, self.witness, self.recipe, self.target)
        for refusal in refusals(ready.network, self.target):
            raise QuantkitError(f"{self.recipe.model}: {refusal}")
        return ready

    @cached_property
    def wishes(self) -> Wishes:
        recipe, exempt = self.recipe, exemptions(self.ready.network, self.recipe)
        return Wishes(exempt, recipe.mixed_precision or "float", feedback=recipe.feedback)


def start(
    recipe: Recipe,
    target: Target,
    datasets: tuple[Dataset, Dataset | None],
    cluster: Executor | None,
    scratch: Path,
) -> Start:
    """`datasets` are those for calibration and for evaluation. `scratch` is an empty folder."""
    find_provider(recipe.provider)
    if is_quantized(original := open_model(recipe)):
        raise QuantkitError(
            f"{model_path(recipe)} is already quantized. Give the float model instead."
        )
    inputs = describe_inputs(original, recipe)
    samples = read_samples(original, inputs, datasets, recipe, scratch)
    everything = [*samples.calibration.items, *samples.report.items]
    original = preflight(original, everything, recipe, target.static_shapes)
    samples = samples.run_on(thread_count(original, recipe), cluster, recipe.provider)
    warnings = warn_of_preprocessing(samples.calibration.items[0])
    witness = make_witness(original, samples.calibration, recipe)
    return Start(recipe, target, original, inputs, samples, witness, warnings)
