"""Run the program on its float models, and keep some calls of each, and what it hands over."""

import math
import os
import re
import threading
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantkit.arrays import Array, Feed, coprime_stride
from quantkit.data.array_files import add_arrays
from quantkit.errors import QuantkitError, located
from quantkit.files.folders import writing_in
from quantkit.formatting import progress
from quantkit.pipelines.cases import Case
from quantkit.pipelines.program import Program
from quantkit.tasks.answers import is_same

MOST_BYTES = 2**31  # of one model's calls on disk
COMPARED_VALUES = 4096  # of an array, which a decoder may get again at every step
FEWEST_CALLS = 16  # that are kept, however large they are


class Port(NamedTuple):
    """An input or an output of one of the models."""

    model: str
    tensor: str

    def __str__(self) -> str:
        return f"{self.model}/{self.tensor}"


class Handover(NamedTuple):
    """An output whose values the program gives, unchanged, to an input."""

    source: Port
    destination: Port


@dataclass(frozen=True)
class Recording:
    """What the float program did on some samples."""

    answers: Sequence[Any]
    files: Mapping[str, Sequence[Path]]  # the inputs of the kept calls, by model
    calls: Mapping[str, Sequence[int]]  # how many each sample made, by model
    handovers: Mapping[Handover, int]  # how often each was seen


def record(
    program: Program, cases: Sequence[Case], most_calls: Mapping[str, int], folder: Path
) -> Recording:
    """Each sample gives an equal share of a model's calls, drawn from all its steps."""
    keepers = {name: _Keeper(folder / name, most) for name, most in most_calls.items()}
    finder, answers, lock = _HandoverFinder(), [], threading.Lock()

    def listen(model: str, inputs: Feed, outputs: Feed) -> None:
        with lock:  # The program may have threads of its own.
            keepers[model].add(inputs)
            finder.add(model, inputs, outputs)

    for index, case in enumerate(progress(cases, "Recording", len(cases), "sample")):
        for keeper in keepers.values():
            keeper.start(case.sample.short_name, index, remaining=len(cases) - index)
        finder.sources.clear()
        answers.append(program.answer(case, {}, listen))
    files = {name: keeper.files for name, keeper in keepers.items()}
    calls = {name: keeper.calls for name, keeper in keepers.items()}
    return Recording(answers, files, calls, finder.handovers)


def check_repeats(program: Program, cases: Sequence[Case], recording: Recording) -> None:
    """Run a sample of each model again.

    A changed answer would be blamed on quantization, and a remembered one would hide its loss.
    """
    called: list[str] = []
    for index in sorted({int(np.flatnonzero(each)[0]) for each in recording.calls.values()}):
        called.clear()
        answer = program.answer(cases[index], {}, lambda model, *_: called.append(model))
        with located(cases[index].sample.name):
            if not is_same(answer, recording.answers[index]):
                raise QuantkitError(
                    "the float program gave two different answers to it. Seed its random numbers "
                    "for each sample, and keep no state between samples."
                )
            for model, counts in recording.calls.items():
                if called.count(model) < counts[index]:
                    raise QuantkitError(
                        f"the second time, the program made fewer calls to the model {model!r}. "
                        "Turn off its cache of results, which would hide the loss."
                    )


@contextmanager
def naming_calls(scratch: Path) -> Iterator[None]:
    """Name a call by its sample in any error, since the user never sees its file."""
    try:
        yield
    except QuantkitError as error:
        file = rf"item \d+: {re.escape(f'{scratch}{os.sep}')}[^,]*[\\/]([^,]*, call \d+)\.npz"
        message, count = re.subn(file, r"\1", str(error))
        if not count:
            raise
        raise QuantkitError(message) from None


class _Keeper:
    """Keeps a seeded selection of one model's calls in files, by weighted reservoir sampling.

    A loop's first steps are unlike all others, so a step's weight falls with its square root.
    """

    def __init__(self, folder: Path, most: int) -> None:
        self._folder, self._most, self._random = folder, most, np.random.RandomState(0)
        self._name, self._remaining, self._step, self._quota = "", 1, 0, 0
        self._earlier: list[Path] = []
        self._ranks: dict[Path, float] = {}  # of this sample's files; the lowest stay
        self.calls: list[int] = []  # of each sample

    @property
    def files(self) -> list[Path]:
        return [*self._earlier, *self._ranks]

    def start(self, name: str, number: int, remaining: int) -> None:
        """Begin a sample. `remaining` counts it too."""
        self._earlier, self._ranks, self._step, self._remaining = self.files, {}, 0, remaining
        self.calls.append(0)
        self._name = f"{number}/{re.sub(r'[^A-Za-z0-9._ -]', '_', name)[:100]}"

    def add(self, inputs: Feed) -> None:
        self.calls[-1] += 1
        if any(array.shape[:1] == (0,) for array in inputs.values()):  # A batch of no samples.
            return
        size = sum(array.nbytes for array in inputs.values())  # A cache may grow with each step.
        self._most = min(self._most, max(MOST_BYTES // max(size, 1), FEWEST_CALLS))
        if not self._step:  # What earlier samples did not use is left for the others.
            share = (self._most - len(self._earlier)) / self._remaining
            self._quota = max(int(share + self._random.random_sample()), not self._earlier)
        self._step += 1
        file = self._folder / f"{self._name}, call {self._step}.npz"
        self._ranks[file] = self._random.exponential(math.sqrt(self._step))
        if len(self._ranks) > self._quota:
            dropped = max(self._ranks, key=self._ranks.__getitem__)
            del self._ranks[dropped]
            if dropped == file:
                return
            dropped.unlink()
        with writing_in(self._folder):
            file.parent.mkdir(parents=True, exist_ok=True)
            _save(file, inputs)


def _save(file: Path, arrays: Feed) -> None:
    """A mask's -inf becomes a huge number."""
    with zipfile.ZipFile(file, "w") as archive:
        add_arrays(archive, {name: np.nan_to_num(x, nan=np.nan) for name, x in arrays.items()})


@dataclass
class _HandoverFinder:
    """Matches inputs with the earlier outputs of the same sample, by their values."""

    sources: dict[tuple[int, int], set[Port]] = field(default_factory=lambda: defaultdict(set))
    handovers: Counter[Handover] = field(default_factory=Counter)

    def add(self, model: str, inputs: Feed, outputs: Feed) -> None:
        for name, array in inputs.items():
            key = _key(array) if self.sources else None
            for source in sorted(self.sources.get(key, ())) if key else ():
                self.handovers[Handover(source, Port(model, name))] += 1
        for name, array in outputs.items():
            if key := _key(array):
                self.sources[key].add(Port(model, name))


def _key(array: Array) -> tuple[int, int] | None:
    """Identify float values, in any shape. Zeros and other constants may be equal by chance."""
    if not (isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size):
        return None
    values = array.flat[:: coprime_stride(array.size, COMPARED_VALUES)]
    is_constant = values.min() == values.max() if values.size > 1 else values[0] % 1 == 0
    return None if is_constant else (array.nbytes, zlib.crc32(values.data))
