"""Find the outputs that the samples did not excite. Their figures look good, and show nothing."""

from collections.abc import Collection, Sequence

from quantkit.analysis.records.report import OutputLoss
from quantkit.graph.network import Network, Node
from quantkit.graph.queries import is_elementwise, only_moves
from quantkit.quant.encoding import Encodings
from quantkit.tasks.results import TaskLoss

THRESHOLD = 0.5  # the usual one for a score


def with_silence_marked(
    outputs: Sequence[OutputLoss],
    network: Network,
    encodings: Encodings,
    task: TaskLoss | None,
) -> list[OutputLoss]:
    """Set `never_fires`, and keep `never_varied` only where quantization could do harm."""
    exposed = _behind_quantizers(network, encodings.tensors)
    scores = {out.name: _final_sigmoids(network, out.name) for out in outputs}
    mute = {
        name
        for name, sigmoids in scores.items()
        if sigmoids and not any(_can_fire(node, encodings) for node in sigmoids)
    }
    if task and task.metrics[0].name in ("PSNR", "SSIM"):  # That Sigmoid makes pixels.
        mute.clear()
    # A detector has scores for each size of object, and the samples need not have every size.
    is_detector = bool(task and task.is_detection)
    if is_detector and any(sigmoids and name not in mute for name, sigmoids in scores.items()):
        mute.clear()
    has_varied = not all(out.never_varied for out in outputs)

    def matters(output: OutputLoss) -> bool:
        tensor = network.tensors[output.name]
        if 0 in (tensor.shape or ()):  # It is empty for any input.
            return False
        dtype = tensor.dtype
        is_count = dtype is not None and dtype.kind in "iu" and not output.id_count
        return output.name in exposed and not (has_varied and (is_count or is_detector))

    return [
        out.model_copy(
            update={
                "never_varied": out.never_varied and matters(out),
                "never_fires": out.name in mute,
            }
        )
        for out in outputs
    ]


def _behind_quantizers(network: Network, quantized: Collection[str]) -> set[str]:
    """Return the tensors whose values depend on a quantized one. Priors and sizes do not."""
    behind = network.live.intersection(quantized)
    for name in (*network.inputs, *network.producer):
        if name in behind:
            behind.update(output for node in network.readers[name] for output in node.outputs)
    return behind


def _final_sigmoids(network: Network, output: str) -> list[Node]:
    """Return the Sigmoids whose results reach the output, at most picked or scaled on the way."""
    reaching, sigmoids = {output}, []
    for node in reversed(network.nodes):
        if reaching.isdisjoint(node.outputs):
            continue
        is_scaling = node.op in ("Mul", "Div") and is_elementwise(network, node)
        if node.op in ("Sigmoid", "HardSigmoid"):
            sigmoids.append(node)
        elif is_scaling or only_moves(network, node) or node.op in ("Cast", "ReduceMax"):
            reaching.update(node.reads if is_scaling or node.op == "Concat" else node.inputs[:1])
    return sigmoids


def _can_fire(sigmoid: Node, encodings: Encodings) -> bool:
    logit, score = (encodings.tensors.get(name) for name in (sigmoid.inputs[0], sigmoid.output))
    # A range always includes 0, so a logit's range that ends there saw no positive value.
    return (logit is None or logit.high > 0) and (score is None or score.high > THRESHOLD)
