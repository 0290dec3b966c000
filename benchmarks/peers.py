"""One run of plain float inference, or of a peer: peers.py TOOL MODEL FLOAT.onnx OUT.onnx [COPIES]

It runs in the peers' own environment, and reads the samples COPIES times with the corpus's loader.
"""

import importlib
import os
import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.append(str(Path(os.environ["QUANTKIT_CORPUS"]).parent / "referee"))
if sys.version_info < (3, 11):  # The corpus's loader imports tomllib, which is tomli's newer name.
    sys.modules["tomllib"] = importlib.import_module("tomli")
tool, name, source, out, *copies = sys.argv[1:]
entry = importlib.import_module("corpus").entries()[name]


def feeds():
    for _ in range(int(*copies or [1])):
        yield from entry.feeds("calibration")


def plain():
    import onnxruntime

    session = onnxruntime.InferenceSession(source)
    for feed in feeds():
        session.run(None, feed)


def ort():
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = feeds()

        def get_next(self):
            return next(self.remaining, None)

    kind = quantization.QuantType.QUInt8
    quantization.quantize_static(source, out, Reader(), activation_type=kind, weight_type=kind)


def nncf():
    import nncf
    import onnx
    from nncf.quantization import advanced_parameters as advanced

    files = entry.files("calibration")
    model = nncf.quantize(
        onnx.load(source),
        nncf.Dataset(files, lambda file: entry.load(file)[0]),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(files),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=advanced.OverflowFix.DISABLE,
            weights_quantization_params=advanced.QuantizationParameters(per_channel=False),
        ),
    )
    onnx.save(model, out)


def aimet():
    import json

    import aimet_onnx
    import onnx

    config = json.loads(
        next(Path(aimet_onnx.__file__).parent.rglob("default_config.json")).read_text()
    )
    config["defaults"]["per_channel_quantization"] = "False"
    config["op_type"] = {
        op: {key: value for key, value in settings.items() if key != "per_channel_quantization"}
        for op, settings in config["op_type"].items()
    }
    Path(file := f"{out}.json").write_text(json.dumps(config))
    simulation = aimet_onnx.QuantizationSimModel(
        onnx.load(source), dummy_input=next(feeds()), config_file=file
    )
    simulation.compute_encodings(feeds())
    onnx.save(simulation.to_onnx_qdq(prequantize_constants=True), out)


{"float": plain, "onnxruntime": ort, "nncf": nncf, "aimet": aimet}[tool]()
