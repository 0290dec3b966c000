"""Time --target onnxruntime, fused into integer kernels, against float on one thread."""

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


def cells(entry, weights, folder):
    (target := folder / "target.toml").write_text(f'like = "onnxruntime"\nweights = "{weights}"')
    calibrate(entry, folder / "run", "--target", target, "--no-report")
    pair = session(entry.path), session(folder / "run/model.quant.onnx", folder / "fused")
    feed = next(entry.feeds("evaluation"))
    times = [[seconds(model, feed) for model in pair] for _ in range(REPEATS)]
    slow, fast = map(min, zip(*times, strict=True))
    ops = [node.op_type for node in onnx.load(folder / "fused", "protobuf").graph.node]
    fused = [op.startswith("Q") for op in ops if op.endswith(("Conv", "Gemm", "MatMul"))]
    accuracy = score(entry, (pair[1].run(None, feed) for feed in entry.feeds("evaluation")))
    return accuracy, f"{sum(fused)} of {len(fused)}", f"{slow / fast:.1f}"


def main():
    row("model", "weights", "accuracy", "layers fused", "times as fast as float")
    for name in sys.argv[1:] or ["mobilenet_v1_025", "resnet18", "nanodet_m", "yolov5n_heads"]:
        for weights in ("uint8-symmetric", "int8-symmetric"):
            with tempfile.TemporaryDirectory() as folder:
                row(name, weights, *cells(MODELS[name], weights, Path(folder)))


if __name__ == "__main__":
    main()
