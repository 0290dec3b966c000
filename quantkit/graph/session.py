"""The only place that builds an onnxruntime session."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnxruntime

from quantkit.errors import QuantkitError
from quantkit.graph.external_data import with_external_weights
from quantkit.graph.network import Network
from quantkit.utils.arrays import Array, Feed


class Session:
    """A model that is ready to run, from any number of threads.

    Each run stays on one core. Samples go in parallel instead, which scales better and keeps
    the results independent of the number of threads.
    """

    def __init__(self, network: Network, optimize: bool = True, provider: str = "cpu") -> None:
        self._made_of = network, optimize, provider
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # It would allocate all tensors a second time.
        # Integer kernels differ from CPU to CPU; Q and DQ must run as they are written.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        chosen = find_provider(provider)
        # The weights are lent, not serialized. onnxruntime refuses any that no node reads.
        read = {name for node in network.nodes for name in node.reads}
        lent = {n: np.ascontiguousarray(a) for n, a in network.large_constants.items() if n in read}
        self._lent = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, lent.values()))
        options.add_external_initializers(list(lent), self._lent)
        model = with_external_weights(network, lent, "memory")
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, [_with_options(chosen)], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no other base class.
            raise QuantkitError(f"onnxruntime cannot load the model: {_cause(error)}") from error
        if self._session.get_providers()[0] != chosen:  # It falls back with a mere warning.
            raise QuantkitError(
                f"--provider: {chosen} did not start. Check its libraries and driver."
            )
        self.inputs = list(network.inputs)
        self.outputs: list[str] = [value.name for value in self._session.get_outputs()]

    def __reduce__(self) -> tuple[Any, ...]:
        """Sent to another process, it is built again there."""
        return Session, self._made_of

    def run(self, feed: Mapping[str, Array]) -> Feed:
        given = {name: feed[name] for name in self.inputs}
        try:
            results = self._session.run(None, given)
        except Exception as error:
            raise QuantkitError(f"onnxruntime cannot run the model: {_cause(error)}") from error
        return dict(zip(self.outputs, results, strict=True))

    def output_types(self) -> dict[str, tuple[str, list[Any]]]:
        """Each output's type, such as `tensor(float)`, and shape, as onnxruntime infers them."""
        return {value.name: (value.type, value.shape) for value in self._session.get_outputs()}


@cache
def find_provider(name: str) -> str:
    present = {
        p.removesuffix("ExecutionProvider").lower(): p
        for p in onnxruntime.get_available_providers()
    }
    if (found := present.get(name.lower().removesuffix("executionprovider"))) is None:
        raise QuantkitError(
            f"--provider {name} is not in this onnxruntime, which has {', '.join(present)}. "
            "Install the build that has it, such as onnxruntime-gpu."
        )
    return str(found)


def _with_options(provider: str) -> tuple[str, dict[str, str]]:
    """TF32 keeps 10 bits, too few for a reference."""
    return provider, {"use_tf32": "0"} if provider == "CUDAExecutionProvider" else {}


def _cause(error: Exception) -> str:
    """The message on one line, without its status code and C++ source location."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(?:cc|h):\d+ .*?::.*?\) (?:const )?", "", text).rstrip(". ") + "."
