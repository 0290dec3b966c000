"""The activations of all samples in the float and the quantized model, segment by segment."""

from collections.abc import Callable, Sequence
from pathlib import Path

from quantkit.algorithms.reconstruction.layer_fit import LayerFit, Targets
from quantkit.algorithms.reconstruction.moments import Rows
from quantkit.data.samples import Samples
from quantkit.graph.batching import joined
from quantkit.graph.choices import as_inputs, choice_of, choices_before, following
from quantkit.graph.network import Network
from quantkit.graph.queries import feeding_layers
from quantkit.graph.session import Session
from quantkit.graph.suffixes import INTEGERS
from quantkit.quant.encoding import Encodings
from quantkit.simulate.activation_store import ActivationStore
from quantkit.simulate.lower import lower_segment
from quantkit.simulate.segments import Segment
from quantkit.utils.arrays import Feed
from quantkit.utils.parallel import Result, in_parallel


class Streams:
    """The two streams. Different threads may advance them, if the float stream stays ahead.

    The quantized stream follows the float stream's choices, so that both have the same rows.
    """

    def __init__(
        self,
        network: Network,
        encodings: Encodings,
        samples: Samples,
        batch_size: int,
        memory: int,
        scratch: Path,
    ) -> None:
        self._network, self._encodings = network, encodings
        self._count, self._threads = len(samples), samples.threads
        indices = range(self._count)
        self._batches = [indices[start : start + batch_size] for start in indices[::batch_size]]
        # The other half of the memory is for the sessions, the rows and the Hessians.
        self._floats = ActivationStore(len(self._batches), memory * 0.4, scratch)
        self._quantized = ActivationStore(len(self._batches), memory * 0.1, scratch)
        self._choices = choices_before(network, feeding_layers(network))
        self._chosen: list[Feed] = [{} for _ in self._batches]
        quantized = encodings.only(network.inputs).tensors

        def load(feeds: list[Feed]) -> tuple[Feed, Feed]:
            feed = joined(feeds)
            integers = {name + INTEGERS: e.quantize(feed[name]) for name, e in quantized.items()}
            return feed, integers | {n: a for n, a in feed.items() if n not in quantized}

        for batch, (floats, integers) in enumerate(
            samples.map_batches(load, batch_size, "Loading")
        ):
            self._floats.put(batch, floats)
            self._quantized.put(batch, integers)

    def advance_floats(self, segment: Segment, fit: LayerFit | None) -> list[Targets | None]:
        """Run a segment in float. Return each batch's targets for the fit of its layer."""
        choices = self._choices_in(segment)
        exposed = dict.fromkeys([*segment.outputs, *choices, *([fit.layer.output] if fit else [])])
        if not exposed:
            return []
        session = Session(self._network.segment(segment.nodes, exposed))

        def advance(batch: int) -> Targets | None:
            outputs = session.run(self._floats.get(batch, session.inputs))
            self._floats.keep_only(batch, segment.carried)
            self._floats.put(batch, {name: outputs[name] for name in segment.outputs})
            self._chosen[batch] |= as_inputs(outputs, choices)
            if not (fit and outputs[fit.layer.output].size):
                return None
            rows_per_sample = -(-fit.rows // self._count)
            return fit.targets(self._batches[batch], rows_per_sample, outputs[fit.layer.output])

        return self._for_each_batch(advance)

    def rows(self, fit: LayerFit, targets: Sequence[Targets | None]) -> list[Rows]:
        """Pair the targets with the layer's input, which the quantized stream has reached."""

        def gather(batch: int) -> Rows | None:
            if not (of_batch := targets[batch]):
                return None
            [integers] = self._quantized.get(batch, [fit.layer.data + INTEGERS]).values()
            return fit.gather(of_batch, integers)

        return [rows for rows in self._for_each_batch(gather) if rows]

    def advance_quantized(self, segment: Segment, fitted: Encodings) -> None:
        """Run a quantized segment, with the weights that were just fitted."""
        if not segment.outputs:
            return
        part = self._network.segment(segment.nodes, segment.outputs)
        encodings = self._encodings.only([*part.inputs, *part.constants, *part.producer]) | fitted
        session = Session(lower_segment(following(part, self._choices_in(segment)), encodings))
        carried = segment.carried | {name + INTEGERS for name in segment.carried}

        def advance(batch: int) -> None:
            chosen = {n: self._chosen[batch][n] for n in session.inputs if n in self._chosen[batch]}
            own = self._quantized.get(batch, (n for n in session.inputs if n not in chosen))
            outputs = session.run(own | chosen)
            self._quantized.keep_only(batch, carried)
            self._quantized.put(batch, outputs)

        self._for_each_batch(advance)

    def _choices_in(self, segment: Segment) -> list[str]:
        return [name for name in map(choice_of, segment.nodes) if name in self._choices]

    def _for_each_batch(self, work: Callable[[int], Result]) -> list[Result]:
        return list(in_parallel(work, range(len(self._batches)), self._threads))
