"""A wrapper of onnxruntime's session. No other module creates one."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from quantkit.arrays import Array, Feed, numeric
from quantkit.errors import QuantkitError
from quantkit.files.low_memory import on_disk, place_of, reuses_freed_memory, trim_heap
from quantkit.graph.network import Network, reads_of
from quantkit.graph.storage import with_dequantized_weights, with_external_weights, with_weights_at

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class Session:
    """A model that is ready to run, from any number of threads.

    Each run uses one core. Samples run in parallel instead, which scales better and makes the
    results independent of the number of threads.
    """

    def __init__(
        self, network: Network, optimize: bool = True, provider: str = "cpu", arena: bool = True
    ) -> None:
        """An `arena` keeps the buffers between runs. Turn it off where each node has a session."""
        self._arguments = network, optimize, provider, arena
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = arena and not reuses_freed_memory()  # One pool is enough.
        options.enable_mem_pattern = False  # It would allocate all tensors a second time.
        # Integer kernels differ from CPU to CPU; Q and DQ must run as they are written.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # The default order dequantizes all weights before it runs the first layer.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        provider_name = find_provider(provider)
        if network.has_weights_on_disk:
            trim_heap()
        network = with_dequantized_weights(network) if optimize else network
        give_weights = _weights_from_files if network.has_weights_on_disk else _weights_from_memory
        model, self._weights = give_weights(network, options)  # They must outlive the session.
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
        return LazySession(*self._arguments).__reduce__()

    def run(self, feed: Mapping[str, Array]) -> Feed:
        inputs = {name: feed[name] for name in self.inputs}
        try:
            results = self._session.run(None, inputs)
        except Exception as error:
            raise QuantkitError(f"onnxruntime cannot run the model: {_cause(error)}") from error
        # For an output that is also an input, onnxruntime up to 1.25 returns the input's memory.
        return {n: inputs.get(n, result) for n, result in zip(self.outputs, results, strict=True)}

    @property
    def in_onnxruntime(self) -> Any:
        return self._session

    def output_types(self) -> dict[str, tuple[str, list[Any]]]:
        """Return each output's type, such as `tensor(float)`, and shape, as onnxruntime infers."""
        return {value.name: (value.type, value.shape) for value in self._session.get_outputs()}


class LazySession:
    """A session that is built when it first runs, and so only in the processes that use it."""

    def __init__(
        self, network: Network, optimize: bool = True, provider: str = "cpu", arena: bool = True
    ) -> None:
        self._arguments = replace(network, tensors={}), optimize, provider, arena
        self._session: Session | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, so that another process builds the session again."""
        return LazySession, self._arguments

    def run(self, feed: Mapping[str, Array]) -> Feed:
        with self._lock:
            self._session = self._session or Session(*self._arguments)
        return self._session.run(feed)


@cache
def find_provider(name: str) -> str:
    """Return onnxruntime's full name for an execution provider such as `cuda`."""
    available = {
        p.removesuffix("ExecutionProvider").lower(): p
        for p in onnxruntime.get_available_providers()
    }
    provider = available.get(name.lower().removesuffix("executionprovider"))
    if provider is None:
        raise QuantkitError(
            f"--provider {name} is not in this onnxruntime, which has {', '.join(available)}. "
            "Install the build that has it, such as onnxruntime-gpu."
        )
    return str(provider)


def fitting_provider(name: str) -> str:
    """Providers other than CUDA compile each graph, which is too slow for the many small ones."""
    return name if find_provider(name) == CUDA else "cpu"


def run_with_defaults(path: Path, feeds: Sequence[Feed]) -> list[Feed]:
    """Run a model file as its user will: in a default session, with every optimization."""
    with _as_our_error():
        session = _load(path, onnxruntime.SessionOptions())
        results = [session.run(None, feed) for feed in feeds]
    names = [value.name for value in session.get_outputs()]
    return [numeric(dict(zip(names, arrays, strict=True))) for arrays in results]


def optimized_nodes(path: Path, scratch: Path) -> list[onnx.NodeProto]:
    """Return the nodes that a default session really runs."""
    options = onnxruntime.SessionOptions()
    optimized = scratch / "optimized.onnx"
    options.optimized_model_filepath = str(optimized)
    weights_file = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(weights_file, "optimized.data")
    with _as_our_error():
        _load(path, options)
    return list(onnx.load(optimized, load_external_data=False).graph.node)


def _read_weights(network: Network) -> Iterator[tuple[str, Array]]:
    """Yield the weights that are not serialized. onnxruntime rejects any that no node reads."""
    read = reads_of(network.nodes)
    return ((n, np.ascontiguousarray(a)) for n, a in network.large_constants.items() if n in read)


def _weights_from_memory(
    network: Network, options: onnxruntime.SessionOptions
) -> tuple[onnx.ModelProto, object]:
    """onnxruntime copies these weights, and then holds a second, packed copy of most."""
    weights = dict(_read_weights(network))
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, weights.values()))
    options.add_external_initializers(list(weights), values)
    return with_external_weights(network, weights, "memory"), values


def _weights_from_files(
    network: Network, options: onnxruntime.SessionOptions
) -> tuple[onnx.ModelProto, object]:
    """onnxruntime maps these weights one at a time, and keeps only the packed copy."""
    weights = {name: on_disk(array) for name, array in _read_weights(network)}
    places = {name: place_of(array) for name, array in weights.items()}
    for folder in {file.parent for file, _ in places.values()}:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder))
    relative = {name: (file.name, offset) for name, (file, offset) in places.items()}
    return with_weights_at(network, relative), weights


def _unsafe_optimizers(network: Network) -> set[str]:
    """onnxruntime fuses a Conv with the Add after it even if the Conv's result is an output."""
    for node in network.nodes:
        is_output = node.op == "Conv" and node.output in network.outputs
        if is_output and any(reader.op == "Add" for reader in network.readers[node.output]):
            return {"ConvAddActivationFusion"}
    return set()


def _with_options(provider: str) -> tuple[str, dict[str, str]]:
    """Turn off TF32 on CUDA, because its 10-bit mantissa is too imprecise for a reference."""
    return provider, {"use_tf32": "0"} if provider == CUDA else {}


def _cause(error: Exception) -> str:
    """Return the error message on one line, without its status code and C++ source location."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(?:cc|h):\d+ .*?::.*?\) (?:const )?", "", text).rstrip(". ") + "."


def _load(path: Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, [CPU], enable_fallback=False)


@contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no other base class.
        raise QuantkitError(" ".join(str(error).split()).rstrip(".")) from error
