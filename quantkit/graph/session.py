"""A wrapper of onnxruntime's session. No other module creates one."""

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

    Each run uses one core. Samples run in parallel instead, which scales better and makes the
    results independent of the number of threads.
    """

    def __init__(self, network: Network, optimize: bool = True, provider: str = "cpu") -> None:
        self._arguments = network, optimize, provider
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # It would allocate all tensors a second time.
        # Integer kernels differ from CPU to CPU; Q and DQ must run as they are written.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        provider_name = find_provider(provider)
        # The weights are shared, not serialized. onnxruntime rejects any that no node reads.
        read = {name for node in network.nodes for name in node.reads}
        shared = {
            n: np.ascontiguousarray(a) for n, a in network.large_constants.items() if n in read
        }
        self._shared_values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, shared.values()))
        options.add_external_initializers(list(shared), self._shared_values)
        model = with_external_weights(network, shared, "memory")
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(),
                options,
                [_with_options(provider_name)],
                enable_fallback=False,
                disabled_optimizers=_unsafe_optimizers(network),
            )
        except Exception as error:  # onnxruntime's errors share no other base class.
            raise QuantkitError(f"onnxruntime cannot load the model: {_cause(error)}") from error
        if self._session.get_providers()[0] != provider_name:  # A fallback only logs a warning.
            raise QuantkitError(
                f"--provider: {provider_name} did not start. Check its libraries and driver."
            )
        self.inputs = list(network.inputs)
        self.outputs: list[str] = [value.name for value in self._session.get_outputs()]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, so that another process builds the session again."""
        return Session, self._arguments

    def run(self, feed: Mapping[str, Array]) -> Feed:
        inputs = {name: feed[name] for name in self.inputs}
        try:
            results = self._session.run(None, inputs)
        except Exception as error:
            raise QuantkitError(f"onnxruntime cannot run the model: {_cause(error)}") from error
        # For an output that is also an input, onnxruntime 1.23 returns memory that it does not own.
        return {n: inputs.get(n, result) for n, result in zip(self.outputs, results, strict=True)}

    def output_types(self) -> dict[str, tuple[str, list[Any]]]:
        """Return each output's type, such as `tensor(float)`, and shape, as onnxruntime infers."""
        return {value.name: (value.type, value.shape) for value in self._session.get_outputs()}


@cache
def find_provider(name: str) -> str:
    """Return onnxruntime's full name for an execution provider such as `cuda`."""
    available = {
        p.removesuffix("ExecutionProvider").lower(): p
        for p in onnxruntime.get_available_providers()
    }
    if (provider := available.get(name.lower().removesuffix("executionprovider"))) is None:
        raise QuantkitError(
            f"--provider {name} is not in this onnxruntime, which has {', '.join(available)}. "
            "Install the build that has it, such as onnxruntime-gpu."
        )
    return str(provider)


def _unsafe_optimizers(network: Network) -> set[str]:
    """onnxruntime fuses a Conv with the Add after it even if the Conv's result is an output."""
    results = (node.output for node in network.nodes if node.op == "Conv")
    readers = (
        node for name in results if name in network.outputs for node in network.readers[name]
    )
    return {"ConvAddActivationFusion"} if any(node.op == "Add" for node in readers) else set()


def _with_options(provider: str) -> tuple[str, dict[str, str]]:
    """Turn off TF32 on CUDA, because its 10-bit mantissa is too imprecise for a reference."""
    return provider, {"use_tf32": "0"} if provider == "CUDAExecutionProvider" else {}


def _cause(error: Exception) -> str:
    """Return the error message on one line, without its status code and C++ source location."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(?:cc|h):\d+ .*?::.*?\) (?:const )?", "", text).rstrip(". ") + "."
