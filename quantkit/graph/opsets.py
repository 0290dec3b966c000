"""Which opsets can be run, and conversion between them."""

from functools import cache

import onnx
from onnx import helper

from quantkit.errors import QuantkitError
from quantkit.graph.nesting import all_nodes
from quantkit.graph.network import Network
from quantkit.graph.session import Session

OLDEST_RUNNABLE = 7
# From here on, Clip, Pad and Resize take their parameters as inputs, as the passes expect.
LOWEST_WRITTEN = 11
# Before this version, every weight had to be a graph input too.
OLDEST_IR = 4


def with_oldest_ir(network: Network) -> Network:
    """Marked with the oldest IR version that can hold it: old toolchains refuse newer marks."""
    needed = helper.find_min_ir_version_for(network.header.opset_import, ignore_unknown=True)
    return network.with_header(ir_version=max(needed, OLDEST_IR))


def with_ir_at_most(network: Network, version: int | None) -> Network:
    if version is None or network.header.ir_version <= version:
        return network
    return network.with_header(ir_version=version)


def runnable(network: Network) -> Network:
    opset = min(max(network.opset, OLDEST_RUNNABLE), newest_runnable())
    return converted(network, opset) if network.opset else network


@cache
def newest_runnable() -> int:
    """onnx is often an opset or two ahead of onnxruntime."""
    return next(filter(_can_run, range(onnx.defs.onnx_opset_version(), 0, -1)))


def converted(network: Network, opset: int) -> Network:
    if (old := network.opset) == opset:
        return network
    try:
        model = onnx.version_converter.convert_version(
            network.to_proto(network.large_constants), opset
        )
    except Exception as error:  # The converter raises errors of several kinds.
        raise QuantkitError(
            f"the model cannot be converted from opset {old} to {opset}: "
            f"{str(error).rpartition('failed: ')[2].strip()}. Export it at opset {opset}."
        ) from error
    for node in all_nodes(model) if old < 11 <= opset else ():
        if node.op_type == "Resize":
            # ONNX's converter leaves the new defaults, which sample half a pixel further on.
            old_way = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            given = {item.name for item in node.attribute}
            node.attribute.extend(
                helper.make_attribute(*pair) for pair in old_way.items() if pair[0] not in given
            )
    return with_oldest_ir(Network.of(model, network.large_constants))


def _can_run(opset: int) -> bool:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []) for name in "xy")
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "x"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "x"], ["y"]),
    ]
    graph = helper.make_graph(nodes, "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    try:
        Session(with_oldest_ir(Network.of(model)), optimize=False)
    except QuantkitError:
        return False
    return True
