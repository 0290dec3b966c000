"""Tiny stand-ins for the files that the guides expect their reader to have."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from detector_nets import CLASSES, SIZE, anchor_free
from media_files import spotter, tone, voice_detector, write_sound, write_video, write_words
from nets import Net, run_model
from PIL import Image
from programs import write_program

import quantkit
from quantkit.backends.paddle import PADDLE
from quantkit.backends.tflite.flatbuffer import to_flatbuffer
from quantkit.backends.tflite.writer import to_graph
from quantkit.graph.load import load_network
from quantkit.graph.shapes import trace
from quantkit.quant.encoding import Encodings
from quantkit.targets.target import load_target

SHAPE = (1, 3, SIZE, SIZE)
CALIBRATION, EVALUATION = 48, 100
NCNN_PARAM = """7767517
3 3
Input data 0 1 data
Convolution conv 1 1 data features 0=4 1=8 3=8 6=768
Pooling pool 1 1 features output 0=1 4=1
"""
PADDLE_MODEL = """
import paddle

net = paddle.nn.Conv2D(3, 4, 3)
paddle.jit.save(net, "inference/model", [paddle.static.InputSpec([1, 3, 32, 32])])
"""


def write_all():
    images = write_images("images", CALIBRATION, "dataset.txt")
    evaluation = write_images("val/images", EVALUATION, "val.txt")
    labels = [f"{path} {index % CLASSES}" for index, path in enumerate(evaluation)]
    Path("labels.txt").write_text("\n".join(labels))
    write_classifier()
    write_trained_model()
    write_dumps(images[0])
    write_yolo()
    write_streaming_model()
    write_audio()
    write_program()
    write_videos(images, evaluation)
    write_ncnn_model()
    write_paddle_model()
    classifier = trace(load_network(Path("model.onnx")), {})
    write_tflite_model("float.tflite", classifier, {"images": "nchw"})


def write_images(folder, count, listing):
    """The brightest colour of an image is its class."""
    Path(folder).mkdir(parents=True)
    rng, paths = np.random.default_rng(count), []
    for index in range(count):
        pixels = rng.integers(0, 120, (SIZE, SIZE, 3), np.uint8)
        pixels[..., index % CLASSES] += rng.integers(80, 136, dtype=np.uint8)
        paths.append(f"{folder}/{index:03}.png")
        Image.fromarray(pixels).save(paths[-1])
    Path(listing).write_text("\n".join(paths))
    return paths


def write_classifier():
    net = Net(SHAPE)
    colours = np.eye(3)[..., None, None] / 16 + net.weights(3, 3, 4, 4) / 50
    features = net.op("Relu", net.op("Conv", net.x, colours, np.ones(3), strides=[4, 4]))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", features))
    net.op("Gemm", pooled, 4 * np.eye(3) - 1, np.zeros(3), out="logits")
    net.nodes[-1].name = "/head/Gemm"
    onnx.save(with_input_named_images(net), "model.onnx")


def write_trained_model():
    options = {"preset": "inception", "target": "tflite", "effort": "fast", "no_report": True}
    with tempfile.TemporaryDirectory() as folder:
        run = quantkit.calibrate("model.onnx", "images", out=folder, **options)
        shutil.copy(run.model_path, "trained.onnx")


def write_dumps(image):
    Path("one_image.png").write_bytes(Path(image).read_bytes())
    pixels = np.asarray(Image.open(image), np.float32).transpose(2, 0, 1)[None]
    Path("tensors").mkdir()
    np.save("tensors/logits.npy", run_model("model.onnx", {"images": pixels / 127.5 - 1})[0])


def write_yolo():
    model = with_input_named_images(anchor_free())
    names = dict(enumerate(["red", "green", "blue"]))
    metadata = {"author": "Ultralytics", "task": "detect", "imgsz": [SIZE, SIZE], "names": names}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, "best.onnx")
    Path("data.yaml").write_text(f"train: images\nval: val/images\nnames: {names}\n")


def write_streaming_model():
    net = Net((1, 4))
    joined = net.op("Concat", net.x, net.input("state", (1, 4)), axis=1)
    state = net.op("Tanh", net.op("MatMul", joined, net.weights(4, 8).T / 2), out="state_out")
    net.op("MatMul", state, net.weights(2, 4).T, out="y")
    net.save("y", "state_out", path="stream.onnx")
    Path("recordings").mkdir()
    for index in range(8):
        np.save(f"recordings/{index}.npy", net.rng.normal(size=(8, 4)).astype(np.float32))


def write_audio():
    write_words("words", ["down", "go", "left"], 12)
    write_tflite_model("kws.tflite", spotter(12).network(), {})
    onnx.save(voice_detector(), "vad.onnx")
    for index in range(2):
        write_sound(f"calls/{index}.flac", tone(300 + 100 * index, 0.2, 8000), 8000)


def write_videos(*lists):
    for name, images in zip(["camera.mp4", "other.mkv"], lists, strict=True):
        write_video(name, [np.asarray(Image.open(image)) for image in images[:12]])


def write_ncnn_model():
    Path("net.param").write_text(NCNN_PARAM)
    weights = np.random.default_rng(0).normal(0, 0.1, 768).astype("<f4")
    float32_tag = bytes(4)
    Path("net.bin").write_bytes(float32_tag + weights.tobytes())


def write_paddle_model():
    if python := PADDLE.python():
        subprocess.run([python, "-c", PADDLE_MODEL], check=True)
        return
    # Without Paddle, the command ends before it reads these.
    Path("inference").mkdir()
    Path("inference/model.pdmodel").touch()
    Path("inference/model.pdiparams").touch()


def write_tflite_model(name, network, layouts):
    graph = to_graph(network, Encodings(), load_target("tflite"), layouts)
    Path(name).write_bytes(to_flatbuffer(graph))


def with_input_named_images(net):
    model = net.model()
    model.graph.input[0].name = model.graph.node[0].input[0] = "images"
    return model
