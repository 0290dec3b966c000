"""What a vendor's format is made from, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from quantkit.analysis.records.common import Check
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.graph.cut import pin_shapes
from quantkit.graph.equivalence import EquivalenceCheck
from quantkit.graph.external_data import model_files
from quantkit.graph.network import Network, Node
from quantkit.graph.operators import Kind
from quantkit.graph.prepare import Preparation
from quantkit.graph.queries import kind_of
from quantkit.graph.session import Session
from quantkit.quant.encoding import Encodings
from quantkit.simulate.lower import lower
from quantkit.targets.target import Target
from quantkit.utils.arrays import Feed, numeric
from quantkit.utils.atomic_folder import write_files
from quantkit.utils.difference import Difference

# Another order of sums flips a few codes, so a runtime is as far from float as we are, not equal.
SLACK_DB, CLOSE_DB = 3, 40


@dataclass(frozen=True)
class ExportJob:
    run: Path
    target: Target
    network: Network  # in float, traced at the shapes of the first feed
    encodings: Encodings
    inputs: Sequence[Input]
    feeds: Sequence[Feed]  # a few samples, for the checks
    python: Path | None  # that has the vendor's package
    folder: Path  # to fill
    scratch: Path

    @cached_property
    def quantized(self) -> Network:
        return lower(self.network, self.encodings)

    @cached_property
    def with_dequantized_weights(self) -> Network:
        """In float, but with the weights that the integers stand for."""
        values = {name: stored.values() for name, stored in self.encodings.constants.items()}
        return replace(self.network, constants={**self.network.constants, **values})

    @property
    def layers(self) -> list[Node]:
        """Those with integer weights."""
        layers = (node for node in self.network.nodes if kind_of(node) is Kind.LAYER)
        return [node for node in layers if node.inputs[1] in self.encodings.constants]

    def at_fixed_shapes(self, network: Network) -> Network:
        """Those of the samples, with the shape arithmetic that trips converters folded away."""
        pinned = pin_shapes(network, {name: array.shape for name, array in self.feeds[0].items()})
        return Preparation(pinned, network.opset, EquivalenceCheck([], []), passes=()).network

    def outputs(self, network: Network) -> list[Feed]:
        session = Session(network, optimize=False)
        return [numeric(session.run(feed)) for feed in self.feeds]

    def send(self, feeds: Sequence[Feed]) -> Path:
        """For a vendor's script: one array for each input, in order, with the samples stacked."""
        file = self.scratch / "inputs.npz"
        np.savez(file, *(np.stack([feed[name] for feed in feeds]) for name in feeds[0]))
        return file

    def received(self) -> list[Feed]:
        """What a vendor's script made of them."""
        with np.load(self.scratch / "outputs.npz") as stored:
            stacks = dict(zip(self.network.outputs, stored.values(), strict=True))
        ours = self.outputs(self.network)
        if any(stacks[name][0].size != array.size for name, array in ours[0].items()):
            raise QuantkitError("the converted model's outputs have other sizes than the run's.")
        return [
            {n: stacks[n][i].reshape(a.shape) for n, a in own.items()} for i, own in enumerate(ours)
        ]

    def as_accurate(self, theirs: Sequence[Feed], runtime: str) -> Check:
        exact = self.outputs(self.network)
        found, ours = (worst_db(exact, each) for each in (theirs, self.outputs(self.quantized)))
        return Check(
            name=f"SQNR against float, in {runtime}",
            passed=found >= min(ours, CLOSE_DB) - SLACK_DB,
            found=f"{found:.1f} dB",
            limit=f"our simulator's {ours:.1f} dB, less {SLACK_DB}",
        )


ExportResult = tuple[list[Check], list[str]]


def worst_db(expected: Sequence[Feed], actual: Sequence[Feed]) -> float:
    pairs = list(zip(expected, actual, strict=True))
    sums = (
        sum((Difference.between(a[n], b[n]) for a, b in pairs), Difference()) for n in expected[0]
    )
    return float(np.nan_to_num([each.sqnr_db for each in sums], nan=-np.inf).min())


def save_model(network: Network, path: Path) -> None:
    write_files(path.parent, model_files(network, path.name))
