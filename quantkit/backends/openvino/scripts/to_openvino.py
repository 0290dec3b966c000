"""Usage: to_openvino.py ONNX XML INPUTS. Writes XML, outputs.npz and kernels.json."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def keep_layers_apart(graph: Any, opset: Any) -> None:
    """Give a third axis to the weight of each dense layer that has a fixed batch of several rows.

    The CPU plugin fuses a chain of such layers into one kernel, whose integer results are wrong.
    """
    for node in graph.get_ordered_ops():
        if node.get_type_name() != "MatMul":
            continue
        (x, weight), result = node.input_values(), node.output(0)
        shapes = [each.get_partial_shape() for each in (x, weight)]
        if all(shape.is_static and len(shape) == 2 for shape in shapes) and result.shape[0] > 1:
            flags = node.get_transpose_a(), node.get_transpose_b()
            product = opset.matmul(x, opset.unsqueeze(weight, 0), *flags)
            product.set_friendly_name(node.get_friendly_name())
            result.replace(opset.reshape(product, list(result.shape), False).output(0))


def fold_known_shapes(graph: Any, opset: Any) -> None:
    """Remove the ShapeOf with which the ONNX reader asks for the rank of each convolution.

    The optimizer would read a dynamic batch size there. The first layer's bias is then not fused,
    and all its channels get the bias of the first one.
    """
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "ShapeOf" and node.input(0).get_partial_shape().is_static:
            sizes = opset.constant(list(node.input_value(0).shape), node.get_element_type())
            node.output(0).replace(sizes.output(0))


def main(source: str, converted: str, inputs: str) -> None:
    # Importing openvino sends a report to Intel if this package can be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    graph = core.read_model(source)
    fold_known_shapes(graph, openvino.opset13)
    keep_layers_apart(graph, openvino.opset13)
    openvino.save_model(graph, converted, compress_to_fp16=False)
    # On some CPUs, the float operators would otherwise run in 16 bits.
    model = core.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    samples = zip(*np.load(inputs).values(), strict=True)
    results = [model(list(map(np.asarray, sample))).to_tuple() for sample in samples]
    np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))
    kernels = [
        [
            node.get_friendly_name(),
            *(node.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision")),
        ]
        for node in model.get_runtime_model().get_ordered_ops()
    ]
    Path("kernels.json").write_text(json.dumps(kernels))


if __name__ == "__main__":
    main(*sys.argv[1:])
