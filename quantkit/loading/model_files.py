"""Read a model of any format as an ONNX graph.

A model that is given as an `onnx.ModelProto` is saved in the scratch folder, and then read like any
other. The user sees only that file's name, since the folder is gone when the command ends.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx

from quantkit.errors import QuantkitError
from quantkit.files.folders import write_files
from quantkit.files.paths import check_path
from quantkit.graph.load import load_network, stored_files
from quantkit.graph.network import Network
from quantkit.graph.storage import has_external_data
from quantkit.loading.other_formats import refuse_other_formats
from quantkit.recipe import Recipe
from quantkit.recipe.registry import BACKENDS, resolve_entry
from quantkit.targets.target import Target

IN_MEMORY = "in-memory model"
SAVED_MODELS = "models"  # in the scratch folder

InputShapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Importer:
    """The functions that read a vendor's model format as an ONNX graph."""

    accepts: Callable[[Path], bool]
    # Arguments: the path, the shapes of --input-shape, whether weight values are needed, and the
    # names of --outputs.
    read: Callable[[Path, InputShapes, bool, Sequence[str]], Network]
    source_files: Callable[[Path], list[Path]]


ONNX = Importer(Path.is_file, lambda path, *_: load_network(path), stored_files)


def model_path(recipe: Recipe) -> Path:
    assert recipe.model, "a resolved recipe names its model"
    return recipe.model


def read_model(
    path: Path, shapes: InputShapes, needs_weights: bool = True, outputs: Sequence[str] = ()
) -> Network:
    """Read a model. `shapes` come from --input-shape, for formats that accept any input size.

    An importer may leave out what `outputs` do not need, so that it does not have to convert it.
    """
    check_path(path)
    refuse_other_formats(path)
    return _importer(path).read(path, shapes, needs_weights, outputs)


def source_files(path: Path) -> list[Path]:
    """Return all the files in which the model is stored."""
    return _importer(path).source_files(path)


def source_copies(path: Path, target: Target) -> dict[str, Path]:
    """Return the user's files that the target's export needs, by their names in the run folder."""
    importer = _importer(path)
    if importer is ONNX or not target.export:
        return {}
    backend = resolve_entry(BACKENDS[target.export])
    if backend.importer is not importer or not backend.source_copies:
        return {}
    return dict(zip(backend.source_copies, source_files(path), strict=True))


def save_model(model: onnx.ModelProto, scratch: Path, name: str = IN_MEMORY) -> Path:
    if has_external_data(model):
        raise QuantkitError(
            f"{name}: its external data is not loaded. Give the path of its file instead."
        )
    try:
        content = model.SerializeToString()
    except Exception as error:  # Each implementation of protobuf raises another type.
        raise QuantkitError(
            f"{name}: is over protobuf's limit of 2 GB. Save it with external data, and give "
            "the path."
        ) from error
    (scratch / SAVED_MODELS).mkdir(exist_ok=True)
    write_files(scratch / SAVED_MODELS, {name: [content]})
    return scratch / SAVED_MODELS / name


def is_in_memory(model: Path, scratch: Path) -> bool:
    return model.parent == scratch / SAVED_MODELS


def shown_name(model: Path, scratch: Path) -> str:
    return model.name if is_in_memory(model, scratch) else str(model)


@contextmanager
def hiding_scratch(scratch: Path) -> Iterator[None]:
    """Remove the folder of saved models from the message of any QuantkitError."""
    try:
        yield
    except QuantkitError as error:
        folder = f"{scratch / SAVED_MODELS}{os.sep}"
        if folder not in str(error):
            raise
        raise QuantkitError(str(error).replace(folder, "")) from None


def _importer(path: Path) -> Importer:
    if path.suffix.lower() == ".onnx" and path.is_file():
        return ONNX  # Asking the backends would import them all.
    for entry in BACKENDS.values():
        importer: Importer | None = resolve_entry(entry).importer
        if importer and importer.accepts(path):
            return importer
    if path.is_dir():
        raise QuantkitError(f"{path}: is a folder. Give the model's file, such as model.onnx.")
    return ONNX
