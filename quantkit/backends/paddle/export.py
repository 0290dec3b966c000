"""Export a Paddle-Lite model through x2paddle and Paddle's quantizer, which receives our scales."""

from dataclasses import replace

import numpy as np

from quantkit.backends.export_job import ExportJob, ExportResult, save_model
from quantkit.backends.paddle.packages import PADDLE_LITE
from quantkit.graph.network import Network, Node


def export_paddle_lite(job: ExportJob) -> ExportResult:
    network = job.at_fixed_shapes(job.with_dequantized_weights)
    network = replace(network, nodes=[_with_kernel_shape(network, n) for n in network.nodes])
    save_model(network, job.scratch / "refitted.onnx")
    qmax = job.target.weight_spec.qmax
    layers = []  # three arrays per layer: its weight, channel thresholds and input threshold
    for node in job.layers:
        weight, data = (
            job.encodings.constants[node.inputs[1]],
            job.encodings.tensors[node.inputs[0]],
        )
        channels = np.broadcast_to(weight.scale, len(weight.integers))
        layers += [weight.values(), qmax * channels, np.array(qmax * data.scale)]
    np.savez(job.scratch / "layers.npz", *layers)
    PADDLE_LITE.run(
        "to_paddle_lite.py", job.scratch, job.save_inputs(job.feeds), job.folder, python=job.python
    )
    return [job.check_accuracy(job.load_outputs(), "Paddle's executor")], [
        "model.nb is for ARM, and was not run: Paddle-Lite's x86 kernels cannot verify it."
    ]


def _with_kernel_shape(network: Network, node: Node) -> Node:
    """Add `kernel_shape` to a convolution. It is optional in ONNX, but x2paddle needs it."""
    if node.op not in ("Conv", "ConvTranspose") or "kernel_shape" in node.attributes:
        return node
    return node.changed(kernel_shape=(network.tensors[node.inputs[1]].shape or ())[2:])
