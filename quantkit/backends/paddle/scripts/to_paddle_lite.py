"""Convert a float ONNX model to Paddle-Lite with our scales, in the folder int8.

It reads the model, whose weights are dequantized, from refitted.onnx, and the scales from
layers.npz. It also writes outputs.npz, and the names of the inputs and outputs to names.json.

Usage: to_paddle_lite.py inputs.npz
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.static.quantization import PostTrainingQuantization
from paddlelite.lite import Opt
from x2paddle.convert import onnx2paddle

sys.stdout = sys.stderr  # In one stream, the log ends with the cause of a failure.
CONVOLUTIONS = ["conv2d", "depthwise_conv2d"]
samples, folder = list(zip(*np.load(sys.argv[1]).values(), strict=True)), Path("int8")
folder.mkdir()


def scale_table(program: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the thresholds by tensor name, and the names of the weights that stay in float.

    x2paddle renames everything, so layers are found by their weights.
    """
    arrays, table, float_weights = list(np.load("layers.npz").values()), {}, []
    unmatched = list(zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True))
    for op in (op for op in program.global_block().ops if op.type in CONVOLUTIONS):
        [name], [data] = op.input("Filter"), op.input("Input")
        stored = paddle.static.global_scope().find_var(name)  # None for a computed weight
        weight = np.array(stored.get_tensor() if stored else ())
        if matches := [i for i, layer in enumerate(unmatched) if np.array_equal(layer[0], weight)]:
            _, channels, threshold = unmatched.pop(matches[0])
            table[name], table[data] = channels.tolist(), float(threshold)
        else:
            float_weights.append(name)
    if unmatched:
        sys.exit(f"x2paddle's model lacks {len(unmatched)} of the convolutions.")
    return table, float_weights


try:
    onnx2paddle("refitted.onnx", "float", disable_feedback=True)
except SystemExit:  # It exits with status 0 when it fails.
    sys.exit("x2paddle cannot convert the model.")
paddle.enable_static()
executor = paddle.static.Executor(paddle.CPUPlace())
program, inputs, _ = paddle.static.load_inference_model("float/inference_model/model", executor)
table, in_float = scale_table(program)
(folder / "scales.json").write_text(json.dumps(table))
quantizer = PostTrainingQuantization(
    executor,
    "float/inference_model",
    model_filename="model.pdmodel",
    params_filename="model.pdiparams",
    data_loader=paddle.io.DataLoader(
        [dict(zip(inputs, samples[0], strict=True))], batch_size=None, return_list=True
    ),
    algo="abs_max",
    quantizable_op_type=CONVOLUTIONS,
    skip_tensor_list=in_float or None,
    scale_dict=table,
)
quantizer.quantize()
quantizer.save_quantized_model(str(folder), "model.pdmodel", "model.pdiparams")

program, inputs, outputs = paddle.static.load_inference_model(str(folder / "model"), executor)
results = [executor.run(program, dict(zip(inputs, s, strict=True)), outputs) for s in samples]
Path("names.json").write_text(json.dumps([inputs, [output.name for output in outputs]]))
np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))

lite = Opt()
lite.set_model_file(str(folder / "model.pdmodel"))
lite.set_param_file(str(folder / "model.pdiparams"))
lite.set_valid_places("arm")
lite.set_model_type("naive_buffer")
lite.set_optimize_out(str(folder / "model"))
lite.run()
