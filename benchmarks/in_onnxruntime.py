"""--target onnxruntime, with its layers fused into integer kernels, beside float, on one thread."""

import sys
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
from shared import MODELS, calibrate, row, score

REPEATS = 30


def session(path, optimized=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(optimized or "")
    return onnxruntime.InferenceSession(path, options)


def seconds(model, feed):
    start = time.perf_counter()
    model.run(None, feed)
    return time.perf_counter() - start


def main():
    row("model", "accuracy", "integer layers", "layers left in float", "times as fast as float")
    for name in sys.argv[1:] or ["mobilenet_v1_025", "resnet18", "nanodet_m", "yolov5n_heads"]:
        with tempfile.TemporaryDirectory() as out:
            calibrate(entry := MODELS[name], out, "--target", "onnxruntime", "--no-report")
            pair = session(entry.path), session(Path(out, "model.quant.onnx"), Path(out, "fused"))
            ops = [node.op_type for node in onnx.load(Path(out, "fused"), "protobuf").graph.node]
        feed = next(entry.feeds("evaluation"))
        times = [[seconds(model, feed) for model in pair] for _ in range(REPEATS)]
        slow, fast = map(min, zip(*times, strict=True))
        layers = [op for op in ops if op.endswith(("Conv", "Gemm", "MatMul"))]
        fused = sum(op.startswith("Q") for op in layers)
        accuracy = score(entry, (pair[1].run(None, feed) for feed in entry.feeds("evaluation")))
        row(name, accuracy, fused, len(layers) - fused, f"{slow / fast:.1f}")


if __name__ == "__main__":
    main()
