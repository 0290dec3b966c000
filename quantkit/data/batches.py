"""Take apart one item of a Python dataset, such as a DataLoader's batch: its inputs, its labels."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.data.array_files import as_array, is_tensor
from quantkit.data.columns import label_column
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError


@dataclass(frozen=True)
class Item:
    """The values of one item, as the user gave them."""

    inputs: Any  # one array or path, or a dict of arrays
    label: Any = None
    # A bare numpy array of the input's rank is one sample, but a loader's batch is several.
    is_batch: bool = False


def take_apart(item: Any, names: Sequence[str]) -> Item:
    """Tell the values for the inputs of these `names` from the labels."""
    if isinstance(item, Mapping):
        return _from_dict(item, names)
    if not _is_group(item):
        return Item(item, is_batch=is_tensor(item))
    if len(item) == 2 and (isinstance(item[0], Mapping) or _is_group(item[0])):
        return Item(_inputs(item[0], names), item[1], is_batch=True)
    if len(item) == len(names) + 1:
        return Item(_inputs(item[:-1], names), item[-1], is_batch=True)
    return Item(_inputs(item, names), is_batch=isinstance(item, list) or is_tensor(item[0]))


def one_row_each(arrays: Sequence[Array], inputs: Sequence[Input], label: Any) -> list[Array]:
    """Give each row of a batch its own batch axis. A fixed one is filled with copies of the row."""
    sizes = {array.shape[:1] for array in arrays}
    if len(sizes) > 1 or (sizes != {(1,)} and _is_single(plain_values(label))):
        return list(arrays)  # The first axis is not a batch. It may be time.

    def rows(array: Array, model_input: Input) -> Array:
        if not model_input.shape or array.ndim != len(model_input.shape):
            return array
        batch = model_input.shape[0] or 1
        if batch > 1 and label is None and len(array) % batch == 0:
            return array
        return np.broadcast_to(array[:, None], (len(array), batch, *array.shape[1:]))

    return list(map(rows, arrays, inputs))


def labels_of_rows(label: Any, count: int) -> list[Any]:
    """Return the label of each of an item's `count` samples. Tensors become numpy's."""
    label = plain_values(label)
    if label is None:
        return [None] * count
    if isinstance(label, dict):
        columns = [labels_of_rows(column, count) for column in label.values()]
        return [dict(zip(label, row, strict=True)) for row in zip(*columns, strict=True)]
    size = len(label) if isinstance(label, list | np.ndarray) else 1
    if size == count and isinstance(label, list | np.ndarray):
        return list(map(plain_values, label))
    if count > 1:
        raise QuantkitError(f"it has {count} samples and {size} labels. Give one for each sample.")
    return [label]


def plain_values(label: Any) -> Any:
    """Return a label with arrays for its tensors, and Python's own values for single ones."""
    if isinstance(label, Mapping):
        return {key: plain_values(value) for key, value in label.items()}
    if isinstance(label, list | tuple):
        return list(map(plain_values, label))
    if not hasattr(label, "__array__"):
        return label
    values = as_array(label)
    return values if values.ndim else values.item()


def _is_single(label: Any) -> bool:
    return len(label) == 1 if isinstance(label, list | np.ndarray) else np.isscalar(label)


def _inputs(values: Any, names: Sequence[str]) -> Any:
    if isinstance(values, Mapping):
        return _from_dict(values, names).inputs
    if len(values) != len(names):
        raise QuantkitError(
            f"it has {len(values)} parts, but the model's inputs are {list(names)}. Give one "
            "array for each input, or (inputs, labels)."
        )
    is_path = len(names) == 1 and isinstance(values[0], str | os.PathLike)
    return values[0] if is_path else dict(zip(names, values, strict=True))


def _from_dict(item: Mapping[Any, Any], names: Collection[str]) -> Item:
    others = [key for key in item if key not in names]
    column = label_column(list(map(str, others))) if len(item) > len(names) else None
    inputs = dict(item)
    label = None if column is None else inputs.pop(others[column])
    if len(names) == 1 and inputs.keys().isdisjoint(names):  # Paths and ids are not the input.
        arrays = {key: value for key, value in inputs.items() if getattr(value, "ndim", 0) > 1}
        inputs = arrays or inputs
    return Item(inputs, label, label is not None or any(map(is_tensor, inputs.values())))


def _is_group(item: Any) -> bool:
    """A DataLoader gives a list for a tuple. But a list of numbers is an array."""
    if not (isinstance(item, list) and item):
        return isinstance(item, tuple)
    first = item[0]
    is_array = bool(getattr(first, "ndim", 0))
    return is_array or isinstance(first, Mapping | str | os.PathLike) or _is_nested(first)


def _is_nested(first: Any) -> bool:
    return isinstance(first, list | tuple) and any(getattr(each, "ndim", 0) for each in first)
