"""Fit a candidate to the calibration samples, within the work that `--effort` allows."""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.engine.collect import observe
from quantkit.engine.runner import batch_size, with_free_batch
from quantkit.engine.samples import SampleBudget, Samples
from quantkit.engine.sensitivity import Sensitivity, fisher_sensitivity
from quantkit.graph.network import Network
from quantkit.graph.operators.layers import Linear
from quantkit.graph.queries import has_norms
from quantkit.methods.candidates import Candidate, FloatModel
from quantkit.methods.efforts import CHANNEL_SAMPLES, EffortBudget
from quantkit.methods.memory import Footprint
from quantkit.methods.reconstruction.reconstruct import reconstruct
from quantkit.targets.cost import multiply_adds
from quantkit.targets.plan import Plan, PlanOptions
from quantkit.targets.planner import make_plan

# The output positions, over all samples, that a typical layer needs in order not to overfit.
FEWEST_POSITIONS = 3500
# Wide layers have large Hessians. So a model gets at most this many multiply-adds for each element
# of the budget, or else this many samples.
MOST_MULTIPLY_ADDS, SAMPLES_OF_A_HEAVY_MODEL = 96, 24


@dataclass(frozen=True)
class Fitter:
    """The samples that candidates are fitted to, and the time and memory that this may take."""

    samples: Samples
    effort: EffortBudget
    memory: int  # in bytes

    def channel_sensitivity(self, model: FloatModel) -> Sensitivity:
        """Measure on the few samples that are enough for whole channels."""
        return self._sensitivity(model, model.affordable(self.samples, CHANNEL_SAMPLES), True)

    def sensitivity(self, model: FloatModel) -> Sensitivity:
        budget = self.effort.sensitivity_budget(has_norms(model.network))
        return self._sensitivity(model, self._within(budget, model))

    def sensitivity_of(self, candidate: Candidate) -> Sensitivity:
        """Measure only if no earlier step has."""
        return candidate.sensitivity or self.sensitivity(candidate.model)

    def reconstructed(self, start: Candidate) -> Candidate:
        """Return the candidate with all its layers reconstructed."""
        model = start.model
        budget = sample_budget(model.network, model.plan, self.effort.reconstruction_samples)
        samples = self._within(budget, model)
        both_streams = 2 * Footprint.of(model.network).tensors_at_once
        size = self._batch_size(model, both_streams)
        sensitivity = self.sensitivity_of(start)
        encodings = reconstruct(
            with_free_batch(model.network) if size > 1 else model.network,
            model.plan,
            start.encodings,
            sensitivity,
            samples,
            size,
            self.effort.reconstruction,
            self.memory,
            model.kept_weights,
        )
        return replace(start, encodings=encodings, sensitivity=sensitivity, is_reconstructed=True)

    def _sensitivity(
        self, model: FloatModel, samples: Samples, only_channels: bool = False
    ) -> Sensitivity:
        size = self._batch_size(model, Footprint.of(model.network).tensors)
        network = with_free_batch(model.network) if size > 1 else model.network
        return fisher_sensitivity(
            network, model.plan, model.statistics, samples, size, only_channels
        )

    def _within(self, budget: SampleBudget, model: FloatModel) -> Samples:
        """Return as many samples and augmented copies as the budget allows."""
        return model.affordable(self.samples.augmented(self.effort.augmentations), budget)

    def _batch_size(self, model: FloatModel, bytes_per_sample: int) -> int:
        size = batch_size(self.samples.block_size, bytes_per_sample, self.memory)
        return size if model.is_batchable else 1


def requantized(start: Candidate, options: PlanOptions, fitter: Fitter) -> Candidate:
    """Plan the model with these options, and repeat the fitting steps that `start` had."""
    old = start.model
    plan = make_plan(old.network, old.target, options)
    missing = [name for name in plan.observed if name not in old.statistics]
    statistics = {**old.statistics, **observe(old.network, missing, fitter.samples)}
    model = replace(old, plan_options=options, plan=plan, statistics=statistics)
    candidate = model.quantized(start.sensitivity, start.clip_penalty)
    return fitter.reconstructed(candidate) if start.is_reconstructed else candidate


def sample_budget(network: Network, plan: Plan, budget: SampleBudget) -> SampleBudget:
    """Return the budget, with more samples if most weights work on few pixels or tokens.

    The budget alone follows the size of all tensors, which the first layers decide.
    """
    maps = []
    for layer in plan.layers:
        sizes, linear = network.tensors[layer.output].sizes, Linear.of(network, layer.node)
        count = np.prod(np.delete(sizes, linear.output_axis)) if linear and sizes else 0
        if count > 1:
            maps.append((count, network.constants[layer.weight].size))
    if not maps:
        return budget
    positions, weights = np.transpose(sorted(maps))
    median = positions[np.searchsorted(weights.cumsum(), weights.sum() / 2)]
    arithmetic = sum(multiply_adds(network, fused) for fused in plan.fused_ops)
    affordable = max(MOST_MULTIPLY_ADDS * budget.elements // arithmetic, SAMPLES_OF_A_HEAVY_MODEL)
    most = min(affordable, budget.max_samples)
    needed = min(FEWEST_POSITIONS // int(median), most)
    return replace(budget, min_samples=max(budget.min_samples, needed), max_samples=most)
