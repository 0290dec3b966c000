"""Import a .tflite file as an ONNX graph, without TensorFlow.

A file that computes in float becomes a float graph, whatever its weights are stored in. One that
computes in integers becomes a QDQ graph. Either has ports of real values, in the file's layout.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.backends.tflite.importer.check import check_translation
from quantkit.backends.tflite.importer.dilations import with_dilations
from quantkit.backends.tflite.importer.files import (
    FileModel,
    FileOperator,
    FileTensor,
    read_file,
    short_name,
)
from quantkit.backends.tflite.importer.tables import DamagedError
from quantkit.backends.tflite.importer.translation import CONVERTERS, translate
from quantkit.errors import QuantkitError, located, suggestion
from quantkit.files.paths import file_errors
from quantkit.graph.network import Network
from quantkit.graph.storage import with_weights_on_disk
from quantkit.loading.model_files import InputShapes

MOST_SUGGESTED = 8
ADVICE = {
    "custom 'ethos-u'": "Give the file from before Vela.",
    "custom 'edgetpu-custom-op'": "Give the file from before the Edge TPU's compiler.",
    **dict.fromkeys(
        ("WHILE", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
        "Convert Keras's recurrent layers with unroll=True.",
    ),
}


def import_tflite(path: Path, shapes: InputShapes, outputs: Sequence[str] = ()) -> Network:
    with file_errors(), located(path):
        model = readable_model(path, outputs)
        translation = translate(model, shapes)
        check_translation(path, model, translation)
    return with_weights_on_disk(translation.network)


def readable_model(path: Path, outputs: Sequence[str] = ()) -> FileModel:
    """Return the part of the file that computes the outputs, if each operator has a converter."""
    model = _cut(read_file(path), outputs)
    try:
        model = with_dilations(model)
    except (ValueError, LookupError, ArithmeticError) as error:
        raise DamagedError("the operators of a dilated convolution do not fit") from error
    if unknown := [each for each in model.operators if each.code not in CONVERTERS]:
        codes = sorted({each.code for each in unknown})
        advice = dict.fromkeys(ADVICE[code] for code in codes if code in ADVICE)
        fix = " ".join(advice) or _cut_advice(model, unknown)
        raise QuantkitError(f"quantkit cannot read {', '.join(codes)}. {fix}")
    return model


def _cut(model: FileModel, names: Sequence[str]) -> FileModel:
    computed = {tensor.name: tensor for each in model.operators for tensor in each.outputs}
    names = [name if name in computed else short_name(name) for name in names]
    if missing := [name for name in names if name not in computed]:
        hint = suggestion(missing[0], computed)
        raise QuantkitError(f"--outputs: no operator makes a tensor {missing[0]!r}.{hint}")
    outputs = list(dict.fromkeys([computed[name] for name in names] or model.outputs))
    wanted: set[FileTensor | None] = set(outputs)
    needed = []
    for operator in reversed(model.operators):
        if wanted.intersection(operator.outputs):
            wanted.update(operator.inputs)
            needed.append(operator)
    if not (needed and model.inputs):
        raise DamagedError("it has no input, or computes no output")
    is_cut = len(needed) < len(model.operators)
    numbers = [each.number for each in reversed(needed)] if is_cut else []
    return replace(model, outputs=outputs, operators=needed[::-1], needed=numbers)


def _cut_advice(model: FileModel, unknown: Sequence[FileOperator]) -> str:
    """Name the last tensors that can be read."""
    readable: set[FileTensor | None] = set(model.inputs)
    lost: set[FileTensor | None] = {tensor for each in unknown for tensor in each.outputs}
    last: list[FileTensor | None] = []
    for operator in model.operators:
        if lost.intersection((*operator.inputs, *operator.outputs)):
            lost.update(operator.outputs)
            last += operator.inputs
        elif readable.intersection(operator.inputs):
            readable.update(operator.outputs)
    ends = dict.fromkeys((*last, *model.outputs))
    names = [x.name for x in ends if x and x in readable and x not in model.inputs]
    if not 0 < len(names) <= MOST_SUGGESTED:
        return "Convert the model without them, or cut before them with --outputs."
    return f"To quantize the part before, give --outputs with {', '.join(map(repr, names))}."
