"""A Paddle-Lite model, by way of x2paddle and Paddle's quantizer, which gets our scales."""

import numpy as np
from onnx import helper

from quantkit.exports.job import Job, Result, save_model
from quantkit.toolchains import PADDLE_LITE

LARGEST_CODE = 127


def export_paddle_lite(job: Job) -> Result:
    network = job.at_fixed_shapes(job.refitted)
    for node in (node for node in network.nodes if node.op in ("Conv", "ConvTranspose")):
        if "kernel_shape" not in node.attributes:  # Optional in ONNX, but not to x2paddle.
            kernel = (network.tensors[node.inputs[1]].shape or ())[2:]
            node.proto.attribute.append(helper.make_attribute("kernel_shape", kernel))
    save_model(network, job.scratch / "refitted.onnx")
    layers = []  # For each: its weight, then the thresholds of its channels and of its input.
    for node in job.layers:
        weight, data = (
            job.encodings.constants[node.inputs[1]],
            job.encodings.tensors[node.inputs[0]],
        )
        channels = np.broadcast_to(weight.scale, len(weight.codes))
        layers += [weight.values(), LARGEST_CODE * channels, np.array(LARGEST_CODE * data.scale)]
    np.savez(job.scratch / "layers.npz", *layers)
    PADDLE_LITE.run(
        "to_paddle_lite.py", job.scratch, job.send(job.feeds), job.folder, python=job.python
    )
    return [job.as_accurate(job.received(), "Paddle's executor")], [
        "model.nb is for ARM, and was not run: Paddle-Lite's x86 kernels are no test of it."
    ]
