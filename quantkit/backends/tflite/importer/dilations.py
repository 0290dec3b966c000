"""Find the dilated convolutions that TensorFlow spells with three operators or more.

It moves the places within each block into the batch, convolves, and moves them back. Around a 1-D
convolution, it also adds an axis and removes it again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.importer.contents import constant_of
from quantkit.backends.tflite.importer.files import FileModel, FileOperator, FileTensor
from quantkit.backends.tflite.importer.schema import SAME

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")


def with_dilations(model: FileModel) -> FileModel:
    producer = {tensor: each for each in model.operators for tensor in each.outputs}
    reads = Counter([*model.outputs, *(x for each in model.operators for x in each.inputs)])
    replaced: dict[FileOperator, list[FileOperator]] = {}
    for last in (each for each in model.operators if each.code == "BATCH_TO_SPACE_ND"):
        chain = [last]
        while len(chain) < 5 and chain[0].code != "SPACE_TO_BATCH_ND":
            source = chain[0].inputs[0]
            if source not in producer or reads[source] > 1:
                break
            chain.insert(0, producer[source])
        if operators := _as_dilated(chain, model):
            replaced |= {each: [] for each in chain} | {last: operators}
    operators = [new for each in model.operators for new in replaced.get(each, [each])]
    return replace(model, operators=operators)


def _as_dilated(chain: Sequence[FileOperator], model: FileModel) -> list[FileOperator]:
    first, last, conv = chain[0], chain[-1], chain[len(chain) // 2]
    is_1d = len(chain) == 5 and chain[1].code in RESHAPES and chain[3].code in RESHAPES
    if first.code != "SPACE_TO_BATCH_ND" or conv.code not in CONVOLUTIONS:
        return []
    block, pads, same_block, crops = (
        _integers(each, model) for each in (*first.inputs[1:], *last.inputs[1:])
    )
    steps = ("strideH", "strideW", "dilationHFactor", "dilationWFactor")
    is_plain = all(conv.options.get(name, 0) <= 1 for name in steps)
    is_plain = is_plain and conv.options.get("padding", SAME) != SAME
    is_whole = block.shape == (1 if is_1d else 2,) and len(chain) == (5 if is_1d else 3)
    if not (
        is_plain and is_whole and np.array_equal(block, same_block) and pads.shape == crops.shape
    ):
        return []
    height, width = [1, *block.tolist()][-2:]
    options = {**conv.options, "dilationHFactor": height, "dilationWFactor": width}
    amounts = _constant(np.pad(pads - crops, ((1, 1), (0, 0))))
    # These tensors now have other elements than in the file.
    padded, wide, result = (
        replace(each.outputs[0], number=None) for each in (first, chain[1], conv)
    )
    pad = replace(first, code="PAD", inputs=[first.inputs[0], amounts], outputs=[padded])
    if not is_1d:
        return [
            pad,
            replace(conv, inputs=[padded, *conv.inputs[1:]], outputs=last.outputs, options=options),
        ]
    return [
        pad,
        replace(
            chain[1], code="EXPAND_DIMS", inputs=[padded, _constant(np.array(1))], outputs=[wide]
        ),
        replace(conv, inputs=[wide, *conv.inputs[1:]], outputs=[result], options=options),
        replace(last, code="SQUEEZE", inputs=[result], options={"squeezeDims": [1]}),
    ]


def _integers(tensor: FileTensor | None, model: FileModel) -> Array:
    """Return a constant, or nothing if the tensor is computed."""
    is_known = tensor is not None and tensor.data is not None and tensor.type == "int32"
    return np.asarray(constant_of(tensor, model.allowance) if tensor and is_known else [])


def _constant(values: Array) -> FileTensor:
    return FileTensor("", "int32", values.shape, data=values.astype("<i4").ravel().view(np.uint8))
