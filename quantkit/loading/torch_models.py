"""Export a PyTorch module to ONNX with the user's own torch, which quantkit never imports."""

import copy
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from quantkit.arrays import Array, Feed
from quantkit.data.array_files import as_array, is_tensor
from quantkit.data.batches import Item, plain_values, take_apart
from quantkit.data.loaders import items_of, rows_of
from quantkit.errors import QuantkitError, located
from quantkit.files.folders import temporary_folder
from quantkit.formatting import shape_text
from quantkit.graph.load import load_network
from quantkit.graph.session import Session

EXPORTED_DB = 20  # Less is another computation. Rounding alone can flip a trained model's levels.
EXPORTERS = {"torch.export": {"dynamo": True}, "TorchScript": {"dynamo": False}}
STDOUT = 1
TRIED_ROWS = 16
OPSET = 18  # the oldest that both exporters write
CONVERT_IT = "Convert it first, with convert, convert_fx or convert_pt2e."
EXPORT_IT = "Export it with torch.onnx.export, and give the result."

log = logging.getLogger(__name__)


def is_torch_model(model: object) -> bool:
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(model, torch.nn.Module)
    return is_module or type(model).__name__ in ("ONNXProgram", "ExportedProgram")


def exported(
    model: Any, dataset: Any, shapes: Mapping[str, Sequence[int]]
) -> tuple[onnx.ModelProto, Any]:
    """Return the model with a batch of 1, and the dataset, whose first item shows the shapes."""
    if type(model).__name__ == "ONNXProgram":
        return model.model_proto, dataset
    if type(model).__name__ == "ExportedProgram":
        model = model.module()
    with _for_inference(model) as module, located(type(module).__name__):
        if isinstance(dataset, str | os.PathLike | None):
            return _export(module, [_from_shapes(module, shapes)]), dataset
        first, rest = _first_item(dataset)
        return _export(module, _examples(module, first, dataset, shapes)), rest


@contextmanager
def _for_inference(module: Any) -> Iterator[Any]:
    """Yield the module in evaluation mode, in float32 on the CPU. The user's stays as it was."""
    torch = sys.modules["torch"]
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # torch.compile wraps it.
    weights = [each for each in module.parameters() if each.is_floating_point()]
    is_plain = all(each.device.type == "cpu" and each.dtype == torch.float32 for each in weights)
    if not is_plain or _has_observers(module):
        module = copy.deepcopy(module).cpu().float()
    with ExitStack() as stack:
        for part in module.modules():
            stack.callback(setattr, part, "training", part.training)
        with suppress(NotImplementedError):  # The mode of what torch.export made is fixed.
            module.eval()
        yield module


def _has_observers(module: Any) -> bool:
    """They learn from every call, also in evaluation mode."""
    names = (type(part).__name__ for part in module.modules())
    return any("FakeQuantize" in name or "Observer" in name for name in names)


def _first_item(dataset: Any) -> tuple[Any, Any]:
    """Return the first item, and a dataset that still has it."""
    if isinstance(dataset, np.ndarray | Mapping) or is_tensor(dataset):
        return dataset, dataset
    if (rows := rows_of(dataset)) and rows.keys:
        for position in range(min(len(rows.keys), TRIED_ROWS)):
            with suppress(QuantkitError):  # A bad row is reported or skipped later.
                return rows.item(position), dataset
        return rows.item(0), dataset
    for first in items_of(dataset) if not isinstance(dataset, Iterator) else dataset:
        return first, chain([first], dataset) if isinstance(dataset, Iterator) else dataset
    raise QuantkitError("the dataset is empty. Give arrays, batches or paths.")


def _parameters(module: Any) -> tuple[list[str], list[str]]:
    """Return the names that `forward` takes, and those of them that it needs: at least one."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # TorchScript's has none.
        return ["input"], ["input"]
    named = [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    names = [each.name for each in named] or ["input"]
    return names, [each.name for each in named if each.default is each.empty] or names[:1]


def _examples(
    module: Any, first: Any, dataset: Any, shapes: Mapping[str, Sequence[int]]
) -> list[Feed]:
    """Return the first item as a batch of 1, read as a batch and as a row: the likelier first."""
    names, needed = _parameters(module)
    inner = first[0] if isinstance(first, list | tuple) and len(first) == 2 else first
    if isinstance(inner, Mapping):
        needed = [name for name in names if name in inner and name != "labels"] or needed
    elif inner is not first and isinstance(inner, list | tuple):
        needed = names[: len(inner)]
    with located("item 0"):
        item = take_apart(first, needed)
        if isinstance(item.inputs, str | os.PathLike):
            return [_from_shapes(module, shapes)]
        arrays = _arrays(item, needed)
    is_one = rows_of(dataset) is not None  # Its batch has one row, and need not be the first axis.
    as_batch, as_row = {}, {}
    for name, given in arrays.items():
        array = given.astype(np.float32) if given.dtype.kind == "f" else given
        as_batch[name] = np.atleast_1d(array) if is_one else np.atleast_1d(array)[:1]
        as_row[name] = array[None]
        if shape := shapes.get(name) or shapes.get(""):
            as_batch[name] = as_row[name] = np.resize(array, shape)
    # An item of a Dataset, unlike one of its loader, has one label and no batch axis.
    is_dataset = is_one and not hasattr(dataset, "batch_sampler")
    is_row = is_dataset or np.isscalar(plain_values(item.label))
    return [as_row, as_batch] if is_row else [as_batch, as_row]


def _arrays(item: Item, names: Sequence[str]) -> Feed:
    values = item.inputs if isinstance(item.inputs, dict) else {names[0]: item.inputs}
    if len(names) == len(values) == 1:
        values = dict(zip(names, values.values(), strict=True))
    if missing := [name for name in names if name not in values]:
        raise QuantkitError(
            f"it has no {missing[0]!r}, only {list(values)}. Key it as `forward` names its inputs."
        )
    return {name: as_array(values[name]) for name in names}


def _from_shapes(module: Any, shapes: Mapping[str, Sequence[int]]) -> Feed:
    if not shapes:
        raise QuantkitError("files do not show its input's shape. Give input_shape=(1, 3, H, W).")
    first = _parameters(module)[0][0]
    random = np.random.default_rng(0)
    return {name or first: random.random(shape, np.float32) for name, shape in shapes.items()}


def _arguments(module: Any, example: Feed) -> tuple[tuple[Any, ...], dict[str, Any]]:
    torch = sys.modules["torch"]
    tensors = {name: torch.from_numpy(np.array(array)) for name, array in example.items()}
    by_position = list(tensors) == _parameters(module)[0][: len(tensors)]
    return (tuple(tensors.values()), {}) if by_position else ((), tensors)


def _first_that_runs(module: Any, examples: Sequence[Feed]) -> tuple[Feed, Feed]:
    """Return an example that the module takes, and its outputs."""
    errors = []
    for example in examples:
        try:
            args, kwargs = _arguments(module, example)
            with sys.modules["torch"].no_grad():
                return example, dict(_outputs(module(*args, **kwargs), "output"))
        except Exception as error:  # The user's module may raise anything.
            errors.append(error)
    shapes = ", ".join(f"{name} {shape_text(array.shape)}" for name, array in examples[0].items())
    raise QuantkitError(
        f"fails on {shapes}: {_first_line(errors[0])}. Give batches, or input_shape=."
    ) from errors[0]


def _export(module: Any, examples: Sequence[Feed]) -> onnx.ModelProto:
    """Each exporter fails on some modules that the other takes, and the first needs onnxscript."""
    torch = sys.modules["torch"]
    example, expected = _first_that_runs(module, examples)
    args, kwargs = _arguments(module, example)
    failures = []
    for exporter, options in EXPORTERS.items():
        try:
            with temporary_folder() as folder, _quiet():
                file = folder / "module.onnx"
                names = {"input_names": list(example), "output_names": list(expected)}
                torch.onnx.export(
                    module, args, str(file), kwargs=kwargs, opset_version=OPSET, **names, **options
                )
                _check(file, example, expected)
                model = onnx.load(file)
        except Exception as error:  # The exporters raise many types.
            failures.append(f"{exporter}: {_first_line(error)}")
            continue
        log.info("%s was exported by %s", type(module).__name__, exporter)
        return model
    fix = CONVERT_IT if _has_observers(module) else EXPORT_IT
    raise QuantkitError(f"cannot be exported. {'; '.join(failures)}. {fix}")


def _outputs(result: Any, name: str) -> Iterator[tuple[str, Array]]:
    """Yield the tensors in the exporters' order, named by their keys or their places."""
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _outputs(value, str(key) if name == "output" else f"{name}_{key}")
    elif isinstance(result, list | tuple):
        for index, value in enumerate(result):
            yield from _outputs(value, f"{name}_{index}")
    elif hasattr(result, "detach"):
        yield name, as_array(result)


def _check(file: Path, example: Feed, expected: Feed) -> None:
    network = load_network(file)
    actual = Session(network, optimize=False).run({name: example[name] for name in network.inputs})
    for name, values in expected.items():
        is_finite = np.isfinite(values)
        error = np.square(actual[name][is_finite] - values[is_finite].astype(float)).sum()
        if not error <= np.square(values[is_finite], dtype=float).sum() / 10 ** (EXPORTED_DB / 10):
            raise QuantkitError(f"its {name} differs from the module's")


def _first_line(error: Exception) -> str:
    cause = error.__cause__ or error  # torch.export wraps it in advice.
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}".rstrip(".")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters print their progress, and whole graphs when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
            saved = os.dup(STDOUT)  # TorchScript prints from C++.
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, STDOUT)
            os.dup2(nowhere.fileno(), STDOUT)
            yield
    finally:
        logging.disable(before)
