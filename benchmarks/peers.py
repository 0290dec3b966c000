"""One run of plain float inference, or of a peer: peers.py TOOL JOB.json FLOAT.onnx OUT.onnx

It runs in the peers' own environment. JOB.json has the images, the input's name, and the
preprocessing as flags of `quantkit calibrate`.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# Without these, the packages send usage data to their makers.
os.environ |= dict.fromkeys(("NNCF_CI", "OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY"), "1")

ADAROUND_STEPS = 1000  # for each layer; AIMET's default is 10,000

tool, job_file, source, out = sys.argv[1:]
job = json.loads(Path(job_file).read_bytes())
files, flags = job["images"], job["flags"]
shape, mean, std = (np.float32(flags[f].split(",")) for f in ("--input-shape", "--mean", "--std"))
is_nchw = shape[1] == 3
height, width = map(int, shape[2:] if is_nchw else shape[1:3])


def resized(image):
    if flags["--resize"] == "stretch":
        return image.resize((width, height), Image.BILINEAR)
    if flags["--resize"] == "letterbox":
        grey = (int(float(flags.get("--pad-value", 0))),) * 3
        return ImageOps.pad(image, (width, height), Image.BILINEAR, grey)
    if flags["--resize"] != "center-crop":
        sys.exit(f"peers.py cannot do --resize {flags['--resize']}.")
    image = ImageOps.cover(image, (int(flags["--resize-short"]),) * 2, Image.BILINEAR)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def load(file):
    pixels = np.asarray(resized(Image.open(file).convert("RGB")), np.float32)
    values = ((pixels[..., ::-1] if flags["--color"] == "bgr" else pixels) - mean) / std
    values = values.transpose(2, 0, 1) if is_nchw else values
    return {job["input"]: np.ascontiguousarray(values[None])}


def feeds():
    return map(load, files)


def plain():
    """Each core decodes and runs one sample at a time, which is the fastest way on a CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(source, options)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(lambda file: len(session.run(None, load(file))), files))


def ort(per_channel=False):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = feeds()

        def get_next(self):
            return next(self.remaining, None)

    kind = quantization.QuantType.QInt8 if per_channel else quantization.QuantType.QUInt8
    types = {"activation_type": kind, "weight_type": kind}
    quantization.quantize_static(source, out, Reader(), per_channel=per_channel, **types)


def nncf(per_channel=False):
    import nncf
    import onnx
    from nncf.quantization import advanced_parameters as advanced

    model = onnx.load(source)
    softmaxes = {node.output[0] for node in model.graph.node if node.op_type == "Softmax"}
    has_attention = any(n.op_type == "MatMul" and n.input[0] in softmaxes for n in model.graph.node)
    model = nncf.quantize(
        model,
        nncf.Dataset(files, load),
        model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(files),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=advanced.OverflowFix.DISABLE,
            weights_quantization_params=advanced.QuantizationParameters(per_channel=per_channel),
        ),
    )
    onnx.save(model, out)


def aimet(adaround=False, per_channel=False):
    import aimet_onnx
    import onnx

    config = json.loads(
        next(Path(aimet_onnx.__file__).parent.rglob("default_config.json")).read_text()
    )
    config["defaults"]["per_channel_quantization"] = str(per_channel)
    config["op_type"] = {
        op: {key: value for key, value in settings.items() if key != "per_channel_quantization"}
        for op, settings in config["op_type"].items()
    }
    Path(file := f"{out}.json").write_text(json.dumps(config))
    simulation = aimet_onnx.QuantizationSimModel(
        onnx.load(source), dummy_input=next(feeds()), config_file=file
    )
    simulation.compute_encodings(feeds())
    if adaround:
        aimet_onnx.apply_adaround(simulation, list(feeds()), num_iterations=ADAROUND_STEPS)
        simulation.compute_encodings(feeds())
    onnx.save(simulation.to_onnx_qdq(prequantize_constants=True), out)


TOOLS = {"float": plain, "onnxruntime": ort, "nncf": nncf, "aimet": aimet}
name, is_per_channel, _ = tool.partition("-per-channel")
run = (TOOLS | {"adaround": lambda: aimet(adaround=True)})[name]
run(per_channel=True) if is_per_channel else run()
