"""Give an output and the inputs that it is handed to one encoding, so that integers can pass."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from quantkit.graph.network import DisjointSets
from quantkit.methods.candidates import Candidate
from quantkit.pipelines.recording import Handover, Port
from quantkit.quant.encoding import Encoding
from quantkit.quant.observers import Range
from quantkit.run.records.pipeline import HandoverResult, Relation
from quantkit.targets.plan import EncodingGroup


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
        common = min(each.low for each in encodings), max(each.high for each in encodings)
        for port in ports:
            if port not in settled:
                ranges[port.model][port.tensor] = common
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
    source = handover.source
    tensor = models[source.model].network.before_cast(source.tensor)
    return Port(source.model, tensor), handover.destination


def _is_settled(group: EncodingGroup, candidate: Candidate) -> bool:
    options = candidate.model.range_options
    is_trained = any(options.trained.of(candidate.network, name) for name in group.tensors)
    return bool(group.spec.fixed or is_trained or options.given.keys() & group.tensors)


def _relation(first: Encoding | None, second: Encoding | None) -> Relation:
    if first is None or second is None:
        return "float" if first is second else "converted"
    return "shared" if first == second else "converted"
