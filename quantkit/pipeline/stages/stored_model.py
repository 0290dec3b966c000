"""Read the encodings of a stored run back from its quantized model."""

from quantkit.errors import QuantkitError
from quantkit.graph.load import load_network
from quantkit.graph.suffixes import SCALE, ZERO_POINT
from quantkit.quant.encoding import Encoding, Encodings, QuantizedArray
from quantkit.run.decode_file import verified_decode
from quantkit.run.folder import model_digest
from quantkit.run.stored import StoredRun


def check_unchanged(run: StoredRun) -> None:
    if model_digest(run.folder) != run.encodings.model_sha256:
        raise QuantkitError(f"{run.model_path} was changed after the run. Calibrate again.")
    if run.encodings.decode:
        verified_decode(run.folder, run.encodings.decode)


def stored_encodings(run: StoredRun) -> Encodings:
    model, tensors, constants = load_network(run.model_path), {}, {}
    stored = model.constants
    for name, entry in run.encodings.tensors.items():
        if entry.parts:
            continue
        scale, zero = stored[name + SCALE], stored[name + ZERO_POINT]
        if entry.role == "activation":
            tensors[name] = Encoding(float(scale), int(zero), zero.dtype.name)  # type: ignore[arg-type]
        else:
            integers = stored[model.producer[name].inputs[0]]  # Layers may share them.
            constants[name] = QuantizedArray(integers, scale, zero, entry.axis or 0)
    return Encodings(tensors, constants)
