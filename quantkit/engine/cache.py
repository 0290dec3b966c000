"""Call a pure function, or read its result if an earlier run had the same arguments."""

import json
import logging
import os
import platform
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from operator import attrgetter
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from zipfile import ZipFile

import numpy as np
import onnx
import PIL

import quantkit
from quantkit.arrays import Array, raw_bytes
from quantkit.data.inputs import Input
from quantkit.data.sample import Sample
from quantkit.engine.cache_format import (
    Builders,
    Decoder,
    Encoder,
    NotEncodable,
    StandIns,
    compared_fields,
)
from quantkit.engine.samples import Samples
from quantkit.engine.workers.threads import in_parallel
from quantkit.files.paths import files_digest, in_home
from quantkit.formatting import progress
from quantkit.graph.network import Network, Node
from quantkit.recipe import Recipe

TREE, ARRAYS = "tree.json", "arrays.bin"
# The user may name a folder that has other files. Only these are ever deleted.
OWN_FILE = re.compile(r"[0-9a-f]{64}\.([0-9a-f]{16}\.partial|quantkit)")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The results of one run take up to this many times the size of the float weights.
COPIES_OF_WEIGHTS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheFolder:
    """The folder, and the most bytes that the results in it may take.

    Each result is one zip archive. It appears whole or not at all, and is never changed, so runs
    share the folder without a lock.
    """

    path: Path
    max_bytes: int

    @contextmanager
    def open(self, key: str) -> Iterator[tuple[Any, Callable[[int], bytes]]]:
        """Yield a result's tree, and a function that reads its bytes. Damage raises an error."""
        with ZipFile(self._file(key)) as archive, archive.open(ARRAYS) as arrays:
            yield json.loads(archive.read(TREE)), arrays.read
            arrays.read()  # zipfile compares the checksum at the end.
        with suppress(OSError):
            os.utime(self._file(key))

    def write(self, key: str, tree: bytes, arrays: Sequence[Array]) -> None:
        """Store a result if it fits. A full or read-only disk only costs the next run some time."""
        if len(tree) + sum(array.nbytes for array in arrays) > self.max_bytes:
            return
        partial = self.path / f"{key}.{secrets.token_hex(8)}.partial"
        with suppress(OSError):
            self.path.mkdir(0o700, parents=True, exist_ok=True)  # Results hold the model's weights.
            try:
                with ZipFile(partial, "x") as archive:
                    archive.writestr(TREE, tree)
                    with archive.open(ARRAYS, "w", force_zip64=True) as member:
                        for array in arrays:
                            member.write(raw_bytes(array))
                partial.replace(self._file(key))
            finally:
                partial.unlink(missing_ok=True)

    def trim(self) -> None:
        """Delete the least recently used files, until the others fit."""
        statuses, total = {}, 0
        with suppress(OSError):
            for file in self.path.iterdir():
                if OWN_FILE.fullmatch(file.name):
                    with suppress(OSError):  # Another run may have deleted it.
                        statuses[file] = file.stat()
        for file in sorted(statuses, key=lambda file: -statuses[file].st_mtime_ns):
            total += statuses[file].st_size
            if total > self.max_bytes:
                with suppress(OSError):
                    file.unlink()

    def _file(self, key: str) -> Path:
        return self.path / f"{key}.quantkit"


@dataclass
class Cache:
    """The results of earlier runs. Without a `folder`, every result is computed."""

    folder: CacheFolder | None = None
    environment: str = ""  # a digest of what decides a result besides the arguments
    stand_ins: StandIns = field(default_factory=dict)
    builders: Builders = field(default_factory=dict)
    reused: int = 0  # the number of results that were read

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kw: Arguments.kwargs
    ) -> Result:
        """Return the result of a module's function, which must depend only on its arguments."""
        name = f"{function.__module__}:{function.__qualname__}"
        return self.get((name, args, kw), lambda: function(*args, **kw))

    def get(self, inputs: object, compute: Callable[[], Result]) -> Result:
        """Return the result of `compute`, which must depend only on `inputs`."""
        encoder = Encoder(self.stand_ins)
        key = self._key(encoder, inputs) if self.folder else None
        if not (self.folder and key):
            return compute()
        # A missing file and every kind of damage mean the same: the result must be computed.
        with suppress(Exception):
            with self.folder.open(key) as (tree, read):
                stored: Result = Decoder(encoder.objects, self.builders, read).decode(tree)
            self.reused += 1
            return stored
        with _warnings() as warnings:
            result = compute()
        if not warnings:  # Otherwise the next run would be silent about the same problem.
            with suppress(NotEncodable):
                self.folder.write(key, *encoder.encode(result))
            self.folder.trim()
        return result

    def _key(self, encoder: Encoder, inputs: object) -> str | None:
        try:
            return encoder.digest((self.environment, inputs))
        except NotEncodable as error:
            log.debug("A result is not cached, because it depends on %s.", error)
            return None


def open_cache(recipe: Recipe, model: Network, samples: Sequence[Samples], scratch: Path) -> Cache:
    """Return the cache of one run. It stores nothing if it is turned off."""
    location = cache_path()
    if (
        recipe.no_cache
        or location is None
        or os.environ.get("QUANTKIT_NO_CACHE", "") not in ("", "0")
        or samples[0].workers.is_cluster  # The libraries of the workers are unknown.
        or model.has_weights_on_disk  # A stored result would be read into memory.
        or COPIES_OF_WEIGHTS * model.weight_bytes > min(recipe.cache_size, recipe.max_memory)
    ):
        return Cache()

    def scratch_key(path: Path) -> str:
        if not path.is_relative_to(scratch):
            raise NotEncodable(f"the file {path}")
        return "scratch"

    sample_keys = SampleKeys(samples)
    stand_ins: StandIns = {
        Samples: sample_keys,
        type(scratch): scratch_key,
        Node: attrgetter("proto"),
    }
    folder = CacheFolder(location, recipe.cache_size)
    folder.trim()  # The limit may be lower than it was.
    return Cache(folder, environment(), stand_ins, {Node: Node})


def cache_path() -> Path | None:
    """Return the cache's folder, or None for a user who names none and has no home folder."""
    base = in_home(os.environ.get("XDG_CACHE_HOME", ""))
    if not (base and base.is_absolute()):  # The XDG specification says to ignore it then.
        base = Path("~/.cache")
    return in_home(os.environ.get("QUANTKIT_CACHE_DIR") or base / "quantkit" / "results")


@cache
def environment() -> str:
    """Return a digest of quantkit's code, the libraries that compute, and the kind of CPU."""
    import onnxruntime  # The page of `diff` uses this module, and must not wait for it.

    code = files_digest(sorted(Path(quantkit.__file__).parent.rglob("*.py"), key=str))
    versions = [module.__version__ for module in (np, onnx, onnxruntime, PIL)]
    versions += map(metadata.version, ("matplotlib", "onnx-ir", "scipy"))
    instructions = np.show_config(mode="dicts").get("SIMD Extensions")
    return Encoder({}).digest([code, versions, sys.version, platform.machine(), instructions])


class SampleKeys:
    """Says what stands for samples: all that a model can see of them, but not their labels."""

    def __init__(self, known: Sequence[Samples]) -> None:
        # Their files are hashed anyway, for samples.json. Holding them also keeps each id in use.
        self._known = list(known)
        self._contents: dict[int, str] = {}

    def __call__(self, samples: Samples) -> object:
        for each in (*self._known, samples):
            wanted = {id(sample) for sample in samples.items} - self._contents.keys()
            if not wanted.isdisjoint(map(id, each.items)):
                self._add(each)
        parts = [part for sample in samples.items for part in sample.parts]
        inputs = {id(part.model_input): part.model_input for part in parts}
        items = [
            (self._contents[id(s)], s.short_name, s.position, s.step, s.augmentation)
            for s in samples.items
        ]
        return Encoder({}).digest(
            [
                compared_fields(replace(samples, items=())),
                [_without_function(model_input) for model_input in inputs.values()],
                [part.is_image for part in parts],
                items,
            ]
        )

    def _add(self, samples: Samples) -> None:
        known = zip(samples.items, samples.digests, samples.function_digests, strict=True)
        contents = in_parallel(lambda each: _content(*each), known, samples.threads)
        hashed = progress(contents, "Hashing", len(samples), "sample")
        self._contents.update(zip(map(id, samples.items), hashed, strict=True))
        self._known.append(samples)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)
        if not logging.getLogger().handlers and logging.lastResort:
            logging.lastResort.handle(record)  # Python prints it only if it finds no handler.


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    """Yield a list that receives the warnings that quantkit logs in the block."""
    logger, collector = logging.getLogger("quantkit"), _Collector()
    logger.addHandler(collector)
    try:
        yield collector.records
    finally:
        logger.removeHandler(collector)


def _content(sample: Sample, digest: str, function_digest: str) -> str:
    """An image is known by its file. Only running the user's function shows what it returns."""
    if function_digest or all(part.is_image for part in sample.parts):
        return function_digest or digest
    return Encoder({}).digest([digest, sample.load()])


def _without_function(model_input: Input) -> Input:
    function = {"preprocess": "function" if model_input.options.preprocess else None}
    return replace(model_input, options=model_input.options.model_copy(update=function))
