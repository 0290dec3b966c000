"""Recordings and videos for the tests, and small models that take them."""

from pathlib import Path

import av
import numpy as np
import soundfile
from nets import Net


def tone(hertz, seconds=1.0, rate=16000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_sound(path, values, rate=16000, **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, values, rate, **settings)
    return path


def write_words(folder, classes, count, seconds=1.0, seed=0):
    """Each class is a tone with noise. The later the class, the higher its tone."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        values = tone(300 * 3 ** (index % len(classes)), seconds)
        noisy = values + rng.normal(0, 0.02, len(values))
        write_sound(f"{folder}/{classes[index % len(classes)]}/{index:03}.wav", noisy)


def spotter(classes=3, shape=(1, 49, 10, 1)):
    net = Net(shape)
    flat = net.op("Flatten", net.x)
    net.op("Softmax", net.op("MatMul", flat, net.weights(classes, np.prod(shape)).T / 20), out="y")
    return net


def voice_detector():
    """Its inputs are a clip of any length, a state, and the sample rate, which scales the clip."""
    net = Net((1, "length"))
    net.inputs[0].name = "input"
    state, rate = net.input("state", (1, 4)), net.input("sr", (), np.int64)
    gain = net.op("Div", net.op("Cast", rate, to=1), 16000.0)
    joined = net.op("Concat", net.op("Mul", "input", gain), state, axis=1)
    state = net.op("Tanh", net.op("MatMul", joined, net.weights(4, 580).T), out="stateN")
    net.op("MatMul", state, net.weights(2, 4).T, out="y")
    return net.model("y", "stateN")


def numbered(number):
    """A picture of 12 squares, which are the bits of the number."""
    bits = np.uint8([20 + 200 * (number >> bit & 1) for bit in range(12)]).reshape(3, 4, 1)
    return bits.repeat(16, 0).repeat(16, 1).repeat(3, 2)


def number_of(pixels):
    return sum(1 << bit for bit, level in enumerate(pixels[8::16, 8::16, 0].flat) if level > 120)


def write_video(path, pictures, codec="libx264", key_every=50, rotation=0, **container):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    height, width, _ = pictures[0].shape
    options = {"g": str(key_every), "sc_threshold": "0" if codec == "libx264" else "1000000000"}
    with av.open(path, "w", options=container) as file:
        stream = file.add_stream(codec, rate=25, width=width, height=height, options=options)
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    return path
