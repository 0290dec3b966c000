"""Reconstruct the layers in order, each on the real output of the quantized layers before it.

Two streams of the samples, float and quantized, advance one wave at a time, so the work grows
linearly with the depth (Nagel et al. 2020, Hubara et al. 2021).
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from quantkit.engine.samples import Samples
from quantkit.engine.sensitivity import Sensitivity
from quantkit.engine.streams import Streams, Wave, waves
from quantkit.engine.workers.threads import Pending, Workers
from quantkit.formatting import progress
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.layers import Linear
from quantkit.graph.provenance import INSIDE_NORM
from quantkit.graph.queries import is_elementwise
from quantkit.graph.session import fitting_provider
from quantkit.methods.reconstruction.layer_fit import (
    LayerFit,
    LayerWork,
    ReconstructionConfig,
    layer_budget,
)
from quantkit.methods.reconstruction.moments import Sums
from quantkit.methods.reconstruction.rows import Rows, RowSampler
from quantkit.quant.encoding import Encodings
from quantkit.quant.weights import Layer
from quantkit.targets.plan import Plan

FEWEST_ROWS = 256  # if the memory holds fewer, the layer keeps its weights rounded to nearest

log = logging.getLogger(__name__)


def reconstruct(
    network: Network,
    plan: Plan,
    encodings: Encodings,
    sensitivity: Sensitivity,
    samples: Samples,
    batch_size: int,
    config: ReconstructionConfig,
    memory: int,
    kept: Collection[str] = (),
) -> Encodings:
    """Return the encodings with reconstructed weights and biases, except for the `kept` weights.

    `sensitivity` must have been measured on these samples, or on a leading part of them.
    Activations that exceed `memory`, in bytes, go to temporary files.
    """
    streams = Streams(network, encodings, samples, batch_size, memory)
    activations, provider = _activations(network, plan), fitting_provider(samples.provider)
    works = _affordable_work(network, plan, encodings, config, layer_budget(memory))
    works = {layer: work for layer, work in works.items() if layer.weight not in kept}
    shares = {layer: work.memory_share for layer, work in works.items()}
    all_waves = list(waves(network, plan.fused_ops, shares))

    def advance_floats(wave: Wave) -> None:
        pickers = {}
        for layer in filter(works.get, wave.layers):
            rows_per_sample = -(-works[layer].rows // len(samples))
            sampler = RowSampler.of(network, layer, encodings, sensitivity, rows_per_sample)
            pickers[layer] = sampler.targets
        streams.advance_floats(wave, pickers)

    def fit_of(layer: Layer) -> LayerFit:
        activation, data = activations.get(layer.output, ()), encodings.tensors[layer.data]
        return LayerFit.of(network, layer, activation, data, sensitivity, works[layer], provider)

    def sends_sums(fit: LayerFit) -> bool:
        positions = network.tensors[fit.layer.output].size // len(fit.importance)
        rows = min(fit.work.rows, positions * len(samples))
        return fit.is_summed_in_shards(rows // streams.shard_count)

    fitted = Encodings()
    advance_floats(all_waves[0])
    for index, wave in enumerate(progress(all_waves, "Reconstructing", len(all_waves), "step")):
        fits = [fit_of(layer) for layer in wave.layers if layer in works]
        pending = streams.read({fit.layer: fit.reader(sends_sums(fit)) for fit in fits})
        # The float stream needs no result of a fit. So it uses the workers that a fit leaves idle.
        if index + 1 < len(all_waves):
            advance_floats(all_waves[index + 1])
        by_layer = zip(*(shard.result() for shard in pending), strict=True)
        new = _solved(list(zip(fits, by_layer, strict=True)), samples.workers)
        streams.advance_quantized(wave, new)
        fitted |= new.with_arrays(network.stored)
    return encodings | fitted


def _solved(
    layers: Sequence[tuple[LayerFit, Sequence[Sums | Rows | None]]], workers: Workers
) -> Encodings:
    """Solve the layers of a wave: the wide ones on all threads, the others side by side."""
    in_turn: list[Callable[[int], Encodings]] = []
    sent: list[Pending[Encodings]] = []
    for fit, shards in layers:
        parts = [each for each in shards if each]
        if parts and in_turn and not fit.is_wide:
            sent.append(workers.submit(len(sent), partial(fit.solve, parts)))
        elif parts:
            in_turn.append(partial(fit.solve, parts))
    solved = Encodings()
    for encodings in (*map(workers.run, in_turn), *(each.result() for each in sent)):
        solved |= encodings
    return solved


def _affordable_work(
    network: Network, plan: Plan, encodings: Encodings, config: ReconstructionConfig, memory: float
) -> Mapping[Layer, LayerWork]:
    """Return the work for each layer that can be fitted.

    Inside a spelled normalization, the streams differ by a rough factor that a fit must not undo.
    """
    works = {}
    for fused in plan.fused_ops:
        layer = fused.layer
        if not layer or INSIDE_NORM in layer.output:
            continue
        if not fused.float_reason and Linear.of(network, layer.node):
            work = LayerWork.of(network, layer, encodings.tensors[layer.data], config, memory)
            if work.rows >= FEWEST_ROWS:
                works[layer] = work
            else:
                log.warning("%s is too wide to reconstruct within --max-memory.", layer.node)
    return works


def _activations(network: Network, plan: Plan) -> dict[str, Sequence[Node]]:
    """Map each layer's output to the element-wise function that is its only consumer, if any."""
    activations: dict[str, Sequence[Node]] = {}
    for group in plan.groups:
        if len(group.tensors) == len(group.consumers) == 1:
            activations[group.tensors[0]] = group.consumers[0].function
    for fused in plan.fused_ops:
        last = fused.nodes[-1]
        if fused.layer and fused.layer.output != last.output and is_elementwise(network, last):
            activations[fused.layer.output] = [last]
    return activations
