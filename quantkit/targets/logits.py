"""Find the quantized tensors that the decode reads as logits, and say where they may be clipped.

The range that suits the many logits of the background would clip the rare ones of the objects.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from quantkit.graph.network import Network
from quantkit.graph.operators import LAYOUT_OPERATORS
from quantkit.targets.decode import LOGIT_READERS
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import EncodingGroup, FusedOp

# Beyond this, a Sigmoid is within 0.00005 of 0 or 1, far under any threshold for a score.
SIGMOID_FLAT = 10.0


def with_logit_limits(
    network: Network, fused_ops: Sequence[FusedOp], groups: Sequence[EncodingGroup]
) -> list[EncodingGroup]:
    decoding = (op for op in fused_ops if op.in_decode or op.float_reason is FloatReason.DECODING)
    decode = [node for fused in decoding for node in fused.nodes]
    readers = defaultdict(set, {name: {"output"} for name in network.outputs})
    for node in reversed(decode):  # Find the operators that each tensor's values end up in.
        later = {op for name in node.outputs for op in readers[name]}
        for name in node.reads:
            readers[name] |= later if node.op in LAYOUT_OPERATORS else {node.op}

    def marked(group: EncodingGroup) -> EncodingGroup:
        names = [consumer.tensor for consumer in group.consumers]
        ops = {op for name in names for op in readers[name]}
        on_chip = any(node not in decode for name in names for node in network.readers[name])
        if ops.isdisjoint(LOGIT_READERS) or on_chip:
            return group
        return replace(group, logit_limit=SIGMOID_FLAT if ops == {"Sigmoid"} else math.inf)

    return [marked(group) for group in groups]
