"""Turn a quantized model into the float graph that the method works on, and its trained scales."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.arrays import Array, Feed, merged
from quantkit.engine.samples import Samples
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import DisjointSets, Network, Node
from quantkit.graph.queries import only_moves, operands
from quantkit.graph.session import LazySession
from quantkit.quant.encoding import Encoding
from quantkit.quant.lifting import Lifted
from quantkit.quant.trained import Quantizer, TrainedScales

EXAMINED_SAMPLES = 16
# An end of a range cuts if it adds this much error, in squared steps: half of that of rounding.
CUTTING_ERROR = 1 / 24


def with_needed_clips(lifted: Lifted, samples: Samples) -> tuple[Network, TrainedScales]:
    """Keep the Clip of a quantizer only where it cuts values off. `lifted` must be traced."""
    network = lifted.network
    clips = [node for node in network.nodes if node.output in lifted.quantizers]
    if not clips:
        return network, TrainedScales()  # With only its weights in integers, it is a float model.
    errors, new = _clipping_errors(network, clips, samples), NetworkBuilder(network)
    for node in network.nodes:
        levels = lifted.quantizers.get(node.output)
        if levels is None:
            new.add(node)
            continue
        low, high, count = errors[node.output]
        limit = CUTTING_ERROR * count * float(levels.scale.min()) ** 2
        _add_clip(new, node, cuts_low=low > limit, cuts_high=high > limit)
    result = without_dead_code(new.result())
    names = _names_behind_clips(network, result, clips)
    result = replace(
        result,
        nodes=[node.renamed(names) for node in result.nodes],
        tensors={**result.tensors, **{names[old]: network.tensors[old] for old in names}},
    )
    copies, quantizers = _copies(result), []
    for clip in clips:
        name = names.get(clip.output, clip.output)
        encoding = lifted.quantizers[clip.output].encoding()
        quantizers.append(Quantizer(copies.get(name, (name,)), encoding))
    tensors = _by_tensor(result, quantizers)
    constants = ((name, levels.encoding()) for name, levels in lifted.constants.items())
    tensors |= {name: encoding for name, encoding in constants if encoding}
    weights = [each for each in lifted.constants.values() if each.bits <= 16]
    return result, TrainedScales(quantizers, tensors, weights)


def _clipping_errors(network: Network, clips: list[Node], samples: Samples) -> Mapping[str, Array]:
    """Return the squared errors at the low and at the high end, and the number of values."""
    names = dict.fromkeys(node.inputs[0] for node in clips if node.inputs[0] in network.producer)
    session = LazySession(network.with_outputs([*names, *network.outputs]), optimize=False)
    ends = {node: [float(network.constants[end]) for end in node.inputs[1:]] for node in clips}

    def measure(feed: Feed) -> Feed:
        values, errors = feed | session.run(feed), {}
        for node, (low, high) in ends.items():
            x = values[node.inputs[0]]
            under, over = (
                np.square(cut, dtype=float) for cut in (x[x < low] - low, x[x > high] - high)
            )
            errors[node.output] = np.array([under.sum(), over.sum(), x.size])
        return errors

    return merged(samples.split(EXAMINED_SAMPLES)[0].map(measure, "Checking the trained scales"))


def _add_clip(new: NetworkBuilder, clip: Node, cuts_low: bool, cuts_high: bool) -> None:
    """Add the simplest node that does the Clip's work."""
    network, source = new.network, clip.inputs[0]
    if not (cuts_low or cuts_high):
        new.op("Identity", source, output=clip.output, name=clip.name)
        return
    low, high = (network.constants[name] for name in clip.inputs[1:])
    before = network.producer.get(source) if network.sole_reader(source) else None
    limits = _limits(network, before) if before else None
    if before and limits:  # As one node, both are fused with their layer.
        source, low, high = before.inputs[0], low.clip(*limits), high.clip(*limits)
        new.constants |= {clip.inputs[1]: np.asarray(low), clip.inputs[2]: np.asarray(high)}
    if low == 0 and not cuts_high and not limits:
        new.op("Relu", source, output=clip.output, name=clip.name)
    else:
        new.add(clip.changed([source, *clip.inputs[1:]]))


def _names_behind_clips(lifted: Network, result: Network, clips: list[Node]) -> dict[str, str]:
    """Move a tensor's name behind its clip. To the user, it means the value that is quantized."""
    names: dict[str, str] = {}
    taken = {*lifted.inputs, *(clip.output for clip in clips)}
    for clip in clips:
        source, node = clip.inputs[0], result.producer.get(clip.output)
        is_free = source not in taken and clip.output not in lifted.outputs
        if node and node.op != "Identity" and is_free and lifted.sole_reader(source):
            names |= {source: f"{source}/unclipped", clip.output: source}
    return names


def _limits(network: Network, node: Node) -> tuple[float, float] | None:
    if node.op == "Relu":
        return 0, np.inf
    low, high = (network.fixed_value(node.input(index)) for index in (1, 2))
    if node.op != "Clip" or low is None or high is None:
        return None
    return low.item(), high.item()


def _copies(network: Network) -> dict[str, tuple[str, ...]]:
    """Return all names of each tensor that has several. Preparation keeps one of them."""
    sets: DisjointSets[str] = DisjointSets()
    for node in network.nodes:
        if node.op in ("Identity", "Dropout"):
            sets.join(node.inputs[0], node.output)
    return {name: tuple(names) for names in sets.groups() for name in names}


def _by_tensor(network: Network, quantizers: list[Quantizer]) -> dict[str, Encoding]:
    """Give each encoding also to the tensors that are only moved or clipped into its tensor.

    Rounding them earlier changes nothing, and spares the chip a second rounding.
    """
    tensors: dict[str, Encoding] = {}
    given = [(each.encoding, each.tensors) for each in quantizers if each.encoding]
    for encoding, names in sorted(given, key=lambda pair: -pair[0].scale):  # The finest wins.
        tensors |= dict.fromkeys(names, encoding)
    for node in reversed(network.nodes):
        passes_on = only_moves(network, node) or node.op in ("Relu", "Clip", "Identity")
        if passes_on and len(node.outputs) == 1 and node.output in tensors:
            for name in filter(network.sole_reader, network.live.intersection(operands(node))):
                tensors.setdefault(name, tensors[node.output])
    return tensors
