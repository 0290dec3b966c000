"""Give an output and the inputs that it is handed to one encoding, so that integers can pass."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from quantkit.graph.network import DisjointSets
from quantkit.methods.candidates import Candidate
from quantkit.pipelines.recording import Handover, Port
from quantkit.quant.encoding import Encoding
from quantkit.quant.observers import Range
from quantkit.run.records.pipeline import HandoverResult, Relation
from quantkit.targets.plan import EncodingGroup

UNSEEN_SHARE = 0.1  # of a range: by so much, the values of two selections of calls may differ


def shared_ranges(
    handovers: Iterable[Handover], firsts: Mapping[str, Candidate]
) -> dict[str, dict[str, Range]]:
    """Return the range of each such tensor, by model.

    A model may tie its own ports too, as where it appends to a cache. So whole groups are joined.
    """
    groups: dict[Port, EncodingGroup] = {}
    for model, first in firsts.items():
        groups |= {
            Port(model, name): group for group in first.plan.groups for name in group.tensors
        }
    sets: DisjointSets[Port] = DisjointSets()
    for handover in handovers:
        ends = _quantized_ends(handover, firsts)
        if all(end in groups for end in ends):
            sets.join(*(Port(end.model, groups[end].tensors[0]) for end in ends), *ends)
    ranges: dict[str, dict[str, Range]] = defaultdict(dict)
    for ports in sets.groups():
        # What the target, the user or a training has settled cannot follow the other side.
        settled = [port for port in ports if _is_settled(groups[port], firsts[port.model])]
        encodings = [firsts[each.model].encodings.tensors[each.tensor] for each in settled or ports]
        low, high = min(each.low for each in encodings), max(each.high for each in encodings)
        if settled and not _fit_in((low, high), settled, ports, firsts):
            continue
        for port in ports:
            # A range without the lowest integer must end at the same highest value.
            is_even = groups[port].spec.symmetric and math.isclose(-low, high, rel_tol=0.01)
            if port not in settled:
                ranges[port.model][port.tensor] = (-high if settled and is_even else low), high
    return ranges


def handover_results(
    handovers: Mapping[Handover, int], finals: Mapping[str, Candidate]
) -> list[HandoverResult]:
    """Say whether each handover has one encoding in the finished models."""
    results = []
    for handover, count in handovers.items():
        ends = _quantized_ends(handover, finals)
        first, second = (finals[end.model].encodings.tensors.get(end.tensor) for end in ends)
        results.append(
            HandoverResult(
                source=str(handover.source),
                destination=str(handover.destination),
                calls=count,
                encoding=_relation(first, second),
            )
        )
    return results


def _quantized_ends(handover: Handover, models: Mapping[str, Candidate]) -> tuple[Port, Port]:
    """A model in float16 computes in float32, between two Casts."""
    source, destination = handover
    output = models[source.model].network.before_cast(source.tensor)
    readers = models[destination.model].network.readers.get(destination.tensor, [])
    is_cast = [node.op for node in readers] == ["Cast"]
    taken = readers[0].output if is_cast else destination.tensor
    return Port(source.model, output), Port(destination.model, taken)


def _fit_in(
    common: Range, settled: Iterable[Port], ports: Iterable[Port], firsts: Mapping[str, Candidate]
) -> bool:
    """An input may also get larger values from elsewhere, which a settled range would clip."""

    def seen(among: Iterable[Port]) -> list[float]:
        found = (firsts[port.model].statistics.get(port.tensor) for port in among)
        return [*common, *(end for each in found if each for end in (each.low, each.high))]

    own, of_all = seen(settled), seen(ports)
    return max(of_all) - min(of_all) <= (1 + UNSEEN_SHARE) * (max(own) - min(own))


def _is_settled(group: EncodingGroup, candidate: Candidate) -> bool:
    options = candidate.model.range_options
    is_trained = any(options.trained.of(candidate.network, name) for name in group.tensors)
    return bool(group.spec.fixed or is_trained or options.given.keys() & group.tensors)


def _relation(first: Encoding | None, second: Encoding | None) -> Relation:
    if first is None or second is None:
        return "float" if first is second else "converted"
    return "shared" if first == second else "converted"
