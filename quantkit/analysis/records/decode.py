"""The description of decode.onnx, which encodings.json and report.json both hold."""

from quantkit.analysis.records.inspection import Port
from quantkit.utils.records import Record


class Decode(Record):
    """The float end of the graph, which was cut off for a chip without float operators."""

    sha256: str
    float_bytes: int
    chip_outputs: list[Port]  # the outputs of model.quant.onnx, which the decode reads by name
