"""A small program of two models: an encoder, and a decoder that runs on its own state."""

from pathlib import Path

import numpy as np
import onnxruntime
from nets import Net

PROGRAM = """import numpy as np


def answer(models, sample):
    [memory] = models["encoder"].run(None, {"x": np.load(sample)})
    state, words = np.zeros((1, 16), np.float32), []
    for _ in range(4):
        scores, state = models["decoder"].run(None, {"memory": memory, "state": state})
        words.append("abcd"[scores.argmax()])
    return " ".join(words)
"""
MODELS = {"encoder": "encoder.onnx", "decoder": "decoder.onnx"}


def write_program(offset=0, counts=(24, 40)):
    """With a large `offset`, one scale cannot tell the decoder's scores apart."""
    net = Net((1, 16))
    net.op("Tanh", net.op("Gemm", net.x, net.weights(16, 16)), out="code")
    net.save(path=MODELS["encoder"])
    net = Net((1, 16), seed=1)
    net.inputs.clear()
    total = net.op("Add", net.input("memory", (1, 16)), net.input("state", (1, 16)))
    net.op("Tanh", net.op("Gemm", total, net.weights(16, 16)), out="next")
    net.op("Gemm", "next", net.weights(16, 4), np.full(4, float(offset)), out="scores")
    net.save("scores", "next", path=MODELS["decoder"])
    Path("app.py").write_text(PROGRAM)

    rng = np.random.default_rng(0)
    for folder, count in zip(("samples", "test"), counts, strict=True):
        Path(folder).mkdir()
        for index in range(count):
            np.save(f"{folder}/{index:03}.npy", rng.normal(size=(1, 16)).astype(np.float32))
    sessions = {name: onnxruntime.InferenceSession(file) for name, file in MODELS.items()}
    lines = (f"{file.name}\t{answer(sessions, file)}\n" for file in sorted(Path("test").iterdir()))
    Path("test.labels").write_text("".join(lines))


exec(PROGRAM, _names := {})
answer = _names["answer"]
