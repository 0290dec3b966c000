"""The inputs and outputs as the chip's runtime takes and gives them."""

import math
from collections.abc import Sequence

import numpy as np

from quantkit.arrays import Feed
from quantkit.backends.chip_model import ChipModel
from quantkit.data.inputs import Input
from quantkit.quant.encoding import Encoding
from quantkit.run.export_file import DevicePort

TO_NHWC = (0, 2, 3, 1)
NCHW_SUFFIX = "_nchw"

# The NPU reads an input with up to this many channels as pixels, with a mean and std for each.
MAX_PIXEL_CHANNELS = 4
# The runtime of these chips converts nothing: the firmware reads and writes the NPU's own buffers.
ZERO_COPY_PLATFORMS = ("rv1103", "rv1106")
ROW_ALIGNMENT, CHANNEL_BLOCK = 16, 16


def input_ports(model: ChipModel, feeds: Sequence[Feed]) -> list[DevicePort]:
    """The runtime takes every input of four axes with axis 1 last, whatever that axis means."""
    inputs = {each.name: each for each in model.inputs}
    ports = [
        _pixel_port(model, inputs[name], feeds) or _port(model, name, channels_last=True)
        for name in model.network.inputs
    ]
    return list(map(_as_npu_buffer, ports)) if _is_zero_copy(model) else ports


def output_ports(model: ChipModel) -> list[DevicePort]:
    """A zero-copy runtime has no NCHW. Its NHWC outputs are not padded."""
    return [_port(model, name, _is_zero_copy(model)) for name in model.network.outputs]


def simulator_feed(ports: Sequence[DevicePort], feed: Feed) -> Feed:
    """The simulator takes the device's order of axes, but quantizes and pads the values itself."""
    values = {}
    for port in ports:
        if port.scale or port.type == "float16":
            port = port.model_copy(update={"scale": None, "zero_point": None, "type": "float32"})
        values[port.name] = port.without_padding(port.to_device(feed[port.model_name]))
    return values


def _is_zero_copy(model: ChipModel) -> bool:
    return model.target.platform in ZERO_COPY_PLATFORMS


def _as_npu_buffer(port: DevicePort) -> DevicePort:
    """The NPU reads pixels in rows of an aligned width, and more channels in blocks."""
    if len(port.shape) != len(TO_NHWC):
        return port
    batch, height, width, channels = port.shape
    if channels <= MAX_PIXEL_CHANNELS:
        stride = math.ceil(width / ROW_ALIGNMENT) * ROW_ALIGNMENT
        return port.model_copy(
            update={"shape": (batch, height, stride, channels), "row_stride": stride}
        )
    shape = (batch, math.ceil(channels / CHANNEL_BLOCK), height, width, CHANNEL_BLOCK)
    return port.model_copy(
        update={"shape": shape, "layout": "nc1hwc2", "channel_block": CHANNEL_BLOCK}
    )


def _pixel_port(model: ChipModel, model_input: Input, feeds: Sequence[Feed]) -> DevicePort | None:
    """Return a port with the mean and std built in, if the runtime can apply them."""
    name, options = model_input.name, model_input.options
    if options.mean is None or options.preprocess or len(model_input.layout or "") != len(TO_NHWC):
        return None
    is_nhwc = model_input.layout == "nhwc"
    port = model.port(
        name,
        name + NCHW_SUFFIX if is_nhwc else name,
        dtype="float32",
        permutation=None if is_nhwc else TO_NHWC,
        takes_pixels=True,
    )
    if port.shape[-1] > MAX_PIXEL_CHANNELS:
        return None
    pixels = np.stack([port.to_device(feed[name]) for feed in feeds])
    if np.allclose(pixels, np.clip(np.rint(pixels), 0, 255), atol=0.01):
        return port.model_copy(update={"type": "uint8"})
    # Arrays may hold other values than whole pixels. A full runtime takes those as floats.
    return None if _is_zero_copy(model) else port


def _port(model: ChipModel, name: str, channels_last: bool) -> DevicePort:
    """The chip has int8 for our uint8, and float16 for floats."""
    has_four_axes = len(model.port(name).shape) == len(TO_NHWC)
    permutation = TO_NHWC if channels_last and has_four_axes else None
    if encoding := model.encodings.tensors.get(name):
        shift = 128 if encoding.dtype == "uint8" else 0
        signed = Encoding(encoding.scale, encoding.zero_point - shift, "int8")
        return model.port(name, encoding=signed, permutation=permutation)
    port = model.port(name, permutation=permutation)
    return port.model_copy(update={"type": "float16"}) if np.dtype(port.type).kind == "f" else port
