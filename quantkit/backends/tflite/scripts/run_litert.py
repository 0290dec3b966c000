"""Run a .tflite file in LiteRT on inputs.npz, and write the tensors that request.json names.

If the file is sound but LiteRT cannot run it, write the reason to refusal.txt.
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

NOT_A_MODEL = "not a valid Flatbuffer"


def with_only(file: bytes, operators: list[int], outputs: list[int]) -> bytes:
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    model, builder = ModelT.InitFromPackedBuf(file, 0), flatbuffers.Builder(len(file))
    graph = model.subgraphs[0]
    graph.operators = [graph.operators[number] for number in operators] or graph.operators
    graph.outputs = [number for number in outputs if number not in graph.inputs]
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


request, file = json.loads(Path("request.json").read_text()), Path(sys.argv[1]).read_bytes()
if request["operators"] or request["has_custom"]:
    file = with_only(file, request["operators"], request["tensors"])
# Only XNNPACK has MediaPipe's custom operator, and it keeps no tensors but the outputs.
kernels = "AUTO" if request["has_custom"] else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
try:
    interpreter = Interpreter(
        model_content=file,
        experimental_op_resolver_type=OpResolverType[kernels],
        experimental_preserve_all_tensors=not request["has_custom"],
    )
    with np.load("inputs.npz") as stored:
        inputs = {int(number): array for number, array in stored.items()}
    for number, array in inputs.items():
        interpreter.resize_tensor_input(number, array.shape)
    interpreter.allocate_tensors()
    for number, array in inputs.items():
        interpreter.set_tensor(number, array)
    interpreter.invoke()
    np.savez("tensors.npz", **{str(n): interpreter.get_tensor(n) for n in request["tensors"]})
except (RuntimeError, ValueError) as error:
    if NOT_A_MODEL in str(error):
        sys.exit(str(error))
    Path("refusal.txt").write_text(" ".join(str(error).split()), "utf-8")
