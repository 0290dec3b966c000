"""Check what the toolkit built against the run, by its log and by the scales that it stored."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantkit.arrays import Feed
from quantkit.backends.checks import Reference, check_none, counted, worst_db
from quantkit.backends.chip_model import ChipModel
from quantkit.formatting import count_text, listed
from quantkit.graph.network import Network
from quantkit.graph.operators.table import Kind, Trait
from quantkit.graph.queries import kind_of
from quantkit.quant.encoding import Encodings
from quantkit.run.export_file import DevicePort
from quantkit.run.records.common import Check

TABLE_TITLE = "Network Layer Information Table"
# ID, operator, type, processor, shapes, cycles as DDR/NPU/total, traffic, then operator:name.
ROW = re.compile(r"\] \d+ +(\w+) +(\w+) +([CGN]PU) .*? \d+/\d+/(\d+) .*? \w+:(.*\S)")
# The compiler goes on after these errors, and so does the simulator.
COMPILER_ERRORS = {
    "The bit width of field value exceeds the limit": "a size too large for the NPU",
    "failed to tile argb mode layer": "an input too wide for the first Conv",
}
# The compiler tries a Transpose on the NPU before it gives it to the CPU. With a batch and a width
# over 1024, that try logs one error, whose value follows from the width.
CPU_TRANSPOSE = re.compile(r"\] \d+ +Transpose +INT8 +CPU +\((?!1,)\d+,\d+,1,(\d+)\)")
FAILED_TRY = "REGTASK: The bit width .* offset: 0x5014, .* value: {:#x}\n"
CUSTOM_OPERATOR = re.compile(
    r"(?:No lowering found for|Meet RKNN unsupport Operator): .*type = (\w+)"
)
MEMORY = re.compile(r"Total (Internal|Weight) Memory Size: ([\d.]+)KB")
MEMORY_KEYS = {"Internal": "activation_bytes", "Weight": "weight_bytes"}

# The toolkit stores a Mul's constant in 16 bits. With a scale that is this many times smaller, each
# of our 8-bit levels is one of its levels, so no value changes.
LEVELS_IN_16_BITS = 257
PICKING_SCALE = 1 / 255  # of the zeros and ones in a Conv that the toolkit adds to move values
PORT_OPERATORS = ("InputOperator", "OutputOperator")
# The chips without float operators have a small runtime, which computes nothing on the CPU.
SMALL_RUNTIME_CPU_OPERATORS = (*PORT_OPERATORS, "Reshape")
LOOKUP = "Gather"  # Rockchip's list of operators says that the small runtime has it too.
LAYER_WORDS = ("Conv", "Gemm", "MatMul", "Attention")

# The toolkit's `dtype`, and its lists `scale` and `zero_point`, for each quantized tensor.
VendorEncodings = Mapping[str, Mapping[str, Any]]


class BuiltLayer(NamedTuple):
    """One operator of the built model."""

    op: str
    type: str  # such as INT8 or FLOAT16
    processor: str
    cycles: int
    name: str


def scales_kept(network: Network, encodings: Encodings, vendor: VendorEncodings) -> Check:
    """Check that the toolkit kept our scales.

    The toolkit renames tensors, so each of its scales is searched for among all of ours.
    """
    scales = [PICKING_SCALE, *(encoding.scale for encoding in encodings.tensors.values())]
    for constant in encodings.constants.values():
        scales += np.ravel(constant.scale).tolist()
        if not constant.scale.ndim:
            scales.append(float(constant.scale) / LEVELS_IN_16_BITS)
    ours, changed = np.sort(scales), []
    for name, row in vendor.items():
        below = np.searchsorted(ours, np.multiply(row["scale"], 0.99999))
        above = np.searchsorted(ours, np.multiply(row["scale"], 1.00001))
        if (below == above).any() and not _is_own_constant(network, encodings, name, row["dtype"]):
            changed.append(name)
    return Check(
        name="tensors whose scale RKNN changed",
        passed=bool(vendor) and not changed,
        found=f"{len(changed)} of {len(vendor)}" + (f" ({listed(changed)})" if changed else ""),
        limit="0",
    )


def no_fp16(model: ChipModel, built: Sequence[BuiltLayer]) -> Check:
    """Check that the toolkit runs no more layers in fp16 than the run left in float."""
    if not built:
        return Check(name="layers in fp16", passed=False, found="not in the log", limit="known")
    names = [
        layer.name
        for layer in built
        if layer.type.startswith("FLOAT") and layer.op != "exDataConvert"
        if any(word in layer.op for word in LAYER_WORDS)
        if not _comes_from_no_layer(model.network, layer.name)
    ]
    planned = sum(node.has(Trait.WEIGHTED) for node in model.float_nodes)
    return Check(
        name="layers in fp16",
        passed=len(names) <= planned,
        found=counted(names),
        limit=f"the run's own {planned}",
    )


def chip_can_run(model: ChipModel, log: str) -> Check:
    """Check for what builds and simulates, but would fail on the board."""
    missing = missing_operators(log) + compiler_errors(log)
    if not model.target.float_operators:
        beyond_npu = (
            layer.op
            for layer in built_layers(log)
            if layer.type.startswith("FLOAT")
            or (layer.processor != "NPU" and layer.op not in (*SMALL_RUNTIME_CPU_OPERATORS, LOOKUP))
        )
        missing = list(dict.fromkeys([*missing, *beyond_npu]))
    return check_none("operators that the chip cannot run", missing)


def ports_kept(
    ports: Sequence[DevicePort], built: Sequence[BuiltLayer], vendor: VendorEncodings
) -> Check:
    """Check that the built file has the types and encodings that deploy.json states."""
    ends = [layer for layer in built if layer.op in PORT_OPERATORS]
    types = {layer.name: layer.type.lower() for layer in ends}
    changed = []
    for port in ports:
        if port.scale is not None:
            row = vendor.get(port.name, {"scale": [0], "zero_point": [0]})
            found = [*row["scale"], *row["zero_point"]]
            is_same = np.allclose(found, [port.scale, port.zero_point or 0], atol=0)
            if types.get(port.name) != port.type or not is_same:
                changed.append(port.name)
        elif port.type == "float16" and types.get(port.name) != port.type:
            changed.append(port.name)
    return check_none("inputs and outputs that differ from deploy.json", changed)


def distance(model: ChipModel, reference: Reference, vendor_outputs: Sequence[Feed]) -> str:
    """Describe the difference from our simulator, in steps if all outputs are quantized."""
    simulated = reference.simulated_outputs
    output_encodings = model.encodings.only(model.network.outputs).tensors
    if output_encodings.keys() != model.network.outputs.keys():
        return f"{worst_db(simulated, vendor_outputs):.0f} dB"
    steps = 0.0
    for ours, theirs in zip(simulated, vendor_outputs, strict=True):
        for name, encoding in output_encodings.items():
            steps = max(steps, np.abs(ours[name] - theirs[name]).max() / encoding.scale)
    return f"at most {count_text(round(steps), 'step')}"


def built_layers(log: str) -> list[BuiltLayer]:
    rows = ROW.findall(log.rpartition(TABLE_TITLE)[2]) if TABLE_TITLE in log else []
    return [BuiltLayer(op, kind, unit, int(cycles), name) for op, kind, unit, cycles, name in rows]


def cpu_operators(built: Sequence[BuiltLayer]) -> list[str]:
    """Leave out the ports, and Reshapes, which the toolkit mostly adds to convert their layout."""
    beside_npu = (layer.op for layer in built if layer.processor != "NPU")
    return [op for op in beside_npu if op not in SMALL_RUNTIME_CPU_OPERATORS]


def missing_operators(log: str) -> list[str]:
    """Return the operators that the toolkit leaves to the user, as custom operators."""
    return list(dict.fromkeys(CUSTOM_OPERATOR.findall(log)))


def compiler_errors(log: str) -> list[str]:
    """Return the meaning of each kind of error that is left in the built model."""
    for width in CPU_TRANSPOSE.findall(log.rpartition(TABLE_TITLE)[2]):
        padded = -(-int(width) // 16) * 16
        log = re.sub(FAILED_TRY.format(8 * padded - 1), "", log, count=1)
    return [meaning for words, meaning in COMPILER_ERRORS.items() if words in log]


def estimates(log: str) -> dict[str, int]:
    """Return the memory and the cycles. The toolkit counts cycles for only some operators."""
    found = {MEMORY_KEYS[kind]: round(float(size) * 1024) for kind, size in MEMORY.findall(log)}
    if cycles := sum(layer.cycles for layer in built_layers(log)):
        found["npu_cycles"] = cycles
    return found


def _is_own_constant(network: Network, encodings: Encodings, name: str, dtype: str) -> bool:
    """Return whether the scale is the toolkit's to choose.

    It makes constants when it writes another operator as a Conv or a Mul. It also quantizes
    operands that the run left in float, and holds that of a Sub in 32 bits.
    """
    if name not in network.constants:
        return bool(re.search(r"_i\d+$", name)) and _comes_from_no_layer(network, name)
    is_operand = all(kind_of(node) is not Kind.LAYER for node in network.readers[name])
    return is_operand and (name not in encodings.constants or dtype == "int32")


def _comes_from_no_layer(network: Network, name: str) -> bool:
    """The toolkit names what it makes after the node that it replaces, or after its result."""
    stems = {stem: node for node in network.nodes for stem in (node.output, node.name)}
    longest = max(filter(name.startswith, stems), key=len, default=None)
    return longest is not None and not stems[longest].has(Trait.WEIGHTED)
