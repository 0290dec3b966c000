"""inputs.npz: the few samples on which an export is checked, or their substitutes.

Each is kept as the model gets it. An image or a recording is also kept raw, and small.
"""

import io
import logging
import math
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.data.array_files import add_arrays, open_arrays
from quantkit.data.datasets import Subset, for_evaluation
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.data.kinds import kinds_for
from quantkit.data.sample import Sample, with_resolved_defaults
from quantkit.errors import QuantkitError, located
from quantkit.graph.network import Network
from quantkit.loading.inputs import describe_inputs
from quantkit.loading.samples import with_states
from quantkit.quant.encoding import Encoding
from quantkit.recipe import Recipe
from quantkit.run.folder import INPUTS
from quantkit.run.raw_samples import raw_sample
from quantkit.run.stored import StoredRun, read_samples_file
from quantkit.run.stored_model import stored_encodings

CHECKED_SAMPLES = 8
MOST_BYTES = 64 * 2**20  # of all of them together, unless one sample is larger
SEARCHED_SAMPLES = 24  # for the one with the most colour

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedInputs:
    """A model's inputs with their preprocessing, and a few feeds of one shape."""

    inputs: Sequence[Input]
    feeds: Sequence[Feed]
    names: Sequence[str]  # of the feeds' samples; empty if the feeds are noise
    raws: Sequence[Feed] = ()  # of each feed: the pixels or the sound, for inputs that have them


def chosen_inputs(inputs: Sequence[Input], samples: Sequence[Sample]) -> CheckedInputs:
    """Choose the first sample, those that are the hardest test, and others from the whole list.

    The lowest and the highest id find a wrong lookup, and strong colours find swapped channels.
    """
    takes_ids = any(each.dtype.kind == "i" and not each.takes_images for each in inputs)
    step = 1 if takes_ids else math.ceil(len(samples) / SEARCHED_SAMPLES)
    first, usable, marks = Feed(), list[Sample](), []
    for sample in samples[::step]:
        with suppress(QuantkitError):  # The run itself has not needed such a sample.
            feed = sample.load()
            first = first or feed
            if all(feed[name].shape == array.shape for name, array in first.items()):
                usable.append(sample)
                marks.append([mark for each in inputs for mark in _marks(each, feed[each.name])])
    if not usable:
        return CheckedInputs(inputs, [], [])
    hardest = np.argmax(marks, axis=0).tolist()
    spread = [round(index) for index in np.linspace(0, len(usable) - 1, CHECKED_SAMPLES)]
    by_priority = list(dict.fromkeys([0, *hardest, *spread]))
    size = sum(array.nbytes for array in first.values())
    count = min(max(MOST_BYTES // max(size, 1), 1), CHECKED_SAMPLES)
    chosen = [usable[index] for index in sorted(by_priority[:count])]
    feeds = [sample.load() for sample in chosen]
    names = [sample.short_name for sample in chosen]
    return CheckedInputs(inputs, feeds, names, [raw_sample(sample) for sample in chosen])


def inputs_file(kept: CheckedInputs) -> bytes:
    """Return the bytes of inputs.npz: for each input, a stack of the feeds, and the raw samples."""
    content = io.BytesIO()
    # np.savez_compressed has only a slow level.
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for index, name in enumerate(each.name for each in kept.inputs):
            arrays = {f"input_{index}": np.stack([feed[name] for feed in kept.feeds])}
            for row, raw in enumerate(kept.raws):
                if name in raw:
                    arrays[f"raw_{index}_{row}"] = raw[name]
            add_arrays(archive, arrays)
    return content.getvalue()


def stored_inputs(run: StoredRun, network: Network, scratch: Path) -> CheckedInputs:
    """Return the inputs that the run keeps. If it has none, use its samples, or else noise."""
    stored = read_samples_file(run.folder)
    inputs = [spec.as_input() for spec in stored.inputs] if stored else []
    if stored and stored.kept and (run.folder / INPUTS).is_file():  # A user may delete it.
        return _kept_inputs(run.folder / INPUTS, inputs, stored.kept)
    described = describe_inputs(network, run.recipe)
    try:
        samples = _listed_samples(run.recipe, network, described, scratch)
        samples[0].load()
    except QuantkitError as error:
        log.warning(
            "The run's samples cannot be read, so the export is checked on noise: %s", error
        )
        samples = []
    # Without samples.json, only the samples show which inputs take images.
    inputs = inputs or with_resolved_defaults(described, samples[:1])
    if samples:
        return chosen_inputs(inputs, samples)
    encodings = stored_encodings(run).tensors
    noise = {spec.name: _noise(spec, encodings.get(spec.name)) for spec in inputs}
    return CheckedInputs(inputs, [noise], [])


def _marks(model_input: Input, values: Array) -> list[float]:
    """Return figures of which each is highest for the sample that is the hardest test."""
    numbers = values.astype(np.float32) if values.size else np.zeros(1)
    if model_input.takes_images:
        channels = np.moveaxis(np.atleast_1d(numbers), (model_input.layout or "").index("c"), 0)
        return [float(np.std(channels[0] - channels[-1]))]
    if model_input.dtype.kind == "i":
        return [-float(numbers.min()), float(numbers.max())]
    return [float(numbers.std())]


def _kept_inputs(file: Path, inputs: Sequence[Input], names: Sequence[str]) -> CheckedInputs:
    with located(file):
        arrays = open_arrays(file)
    stacks = {each.name: arrays[f"input_{index}"] for index, each in enumerate(inputs)}
    feeds, raws = [], []
    for row in range(len(names)):
        feeds.append({name: stack[row, ...] for name, stack in stacks.items()})
        keys = {each.name: f"raw_{index}_{row}" for index, each in enumerate(inputs)}
        raws.append({name: arrays[key] for name, key in keys.items() if key in arrays})
    return CheckedInputs(inputs, feeds, names, raws)


def _listed_samples(
    recipe: Recipe, network: Network, inputs: Sequence[Input], scratch: Path
) -> list[Sample]:
    path = recipe.eval_dataset or recipe.dataset
    if path is None:
        raise QuantkitError("they were given in Python, not as files.")
    screen = (lambda feed: None) if recipe.skip_bad_samples else None
    sample_inputs = [spec for spec in inputs if spec.name not in recipe.feedback]
    dataset = for_evaluation(path, kinds_for(sample_inputs))
    limit = SEARCHED_SAMPLES if isinstance(dataset, Subset) else None
    samples = Indexer(sample_inputs, scratch, screen, bool(recipe.feedback)).index(dataset, limit)
    if states := [spec for spec in inputs if spec.name in recipe.feedback]:
        return with_states(samples[:SEARCHED_SAMPLES], network, states, recipe.feedback, scratch)
    return samples


def _noise(spec: Input, encoding: Encoding | None) -> Array:
    """Return random pixels, or random values in the range that calibration has seen."""
    if spec.shape is None or None in spec.shape[1:]:
        raise QuantkitError(f"the size of {spec} is not known. Calibrate with --input-shape.")
    noise = np.random.default_rng(0).random([size or 1 for size in spec.shape])
    if spec.takes_images:
        noise = spec.normalize(np.rint(noise * 255))
    elif encoding:  # The ends of a range are rare, and many of them at once would saturate.
        noise = (encoding.low + noise * (encoding.high - encoding.low)) / 2
    return np.asarray(noise, spec.dtype)
