"""Run a program in VeriSilicon's driver and NPU simulator, which `make verisilicon` unpacks."""

import json
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Self

from quantkit.arrays import Array
from quantkit.backends.tflite.tensors import Operator
from quantkit.backends.tflite.verisilicon.program import Program
from quantkit.backends.toolchain import ToolchainError, run_program
from quantkit.errors import QuantkitError
from quantkit.files.paths import in_home

SOURCE = Path(__file__).with_name("run_graph.cc")
VARIABLE = "QUANTKIT_VERISILICON_SDK"
HOW_TO_INSTALL = (
    "Run `make verisilicon` in quantkit's repository; it needs g++ and Linux on x86-64. "
    f"{VARIABLE} may name the folder that it unpacks."
)
NAME, SHADER = "VeriSilicon's simulator", "shader"
HEADERS, DRIVER = "build/install/include", "prebuilt-sdk/x86_64_linux"
ENGINES = {"NN": "convolution cores", "TP": "tensor processor", "SH": SHADER, "SW": "CPU"}
# The simulated memory must hold all tensors. Its default takes 4 GiB, and seconds to set up.
SPARE_MEMORY, MEMORY_PER_BYTE = 2**28, 4
# These make the driver log each operation's cycles, and write which of ours it came from.
PROFILING = {
    "CNN_PERF": "1",
    "NN_EXT_SHOW_PERF": "1",
    "VIV_VX_DUMP_NODE_TRACE_DB": "1",
    "VIV_VX_ENABLE_GRAPH_TRANSFORM": "-Dump:1",
}
OPERATION = re.compile(
    r"^layer_id:(\d+) .*\noperation_id.*_TARGET_(\w+)\n(?:.*\n)*?CycleCount: (\d+)", re.MULTILINE
)

Cycles = dict[Operator, Counter[str]]  # of each operator of a program, on each engine


@dataclass(frozen=True)
class Simulation:
    outputs: list[list[Array]]  # for each sample
    cycles: Cycles  # An operator that is not here was merged into another one, or moves no data.


def installed_sdk() -> Path | None:
    if named := os.environ.get(VARIABLE):
        if not os.path.isdir(Path(named, DRIVER)):
            raise QuantkitError(f"{VARIABLE}: {named} has no folder {DRIVER}. {HOW_TO_INSTALL}")
        return Path(named).absolute()
    from_make = in_home("~/.cache/quantkit/verisilicon")
    return from_make if from_make and os.path.isdir(from_make / DRIVER) else None


@dataclass(frozen=True)
class Simulator:
    sdk: Path
    executable: Path

    @classmethod
    def build(cls, sdk: Path, scratch: Path) -> Self:
        """This takes seconds, so the program is not kept, and is never out of date."""
        libraries, executable = sdk / DRIVER / "lib", scratch / SOURCE.stem
        linking = ["-L", libraries, "-Xlinker", f"-rpath-link={libraries}", "-ltim-vx"]
        command = ["g++", "-std=c++17", "-I", sdk / HEADERS, SOURCE, *linking, "-o", executable]
        try:
            run_program(command, scratch, "g++")
        except ToolchainError as error:
            message = f"{error}\n{NAME} in {sdk} may be incomplete. {HOW_TO_INSTALL}"
            raise QuantkitError(message) from error
        return cls(sdk, executable)

    def run(self, program: Program, core: str, samples: Sequence[Sequence[Array]]) -> Simulation:
        """Each sample has the program's inputs, in its order and types."""
        with tempfile.TemporaryDirectory(dir=self.executable.parent) as name:
            folder = Path(name)
            program.write(folder)
            arrays = (array.tobytes() for sample in samples for array in sample)
            (folder / "inputs.bin").write_bytes(b"".join(arrays))
            variables = self._variables(program, core)
            log = run_program([self.executable], folder, NAME, variables)
            # For a name that it does not know, it only warns, and simulates another core.
            if f"pid={core.rpartition('PID')[2].lower()}" not in log:
                raise ToolchainError(f"{NAME} does not have {core}.", log)
            with (folder / "outputs.bin").open("rb") as file:
                outputs = [program.read(file) for _ in samples]
            return Simulation(outputs, _cycles(program, log, folder))

    def _variables(self, program: Program, core: str) -> dict[str, str]:
        size = sum(tensor.size * tensor.dtype.itemsize for tensor in program.graph.names)
        return PROFILING | {
            "VIVANTE_SDK_DIR": str(self.sdk / DRIVER),
            "LD_LIBRARY_PATH": str(self.sdk / DRIVER / "lib"),
            "VSIMULATOR_CONFIG": core,
            "VSIMULATOR_CONTIGUOUS_SIZE": hex(SPARE_MEMORY * (1 + MEMORY_PER_BYTE * size // 2**28)),
            "VIV_VX_DEBUG_LEVEL": "1",
        }


def _cycles(program: Program, log: str, folder: Path) -> Cycles:
    """Follow each logged operation to the driver's node, and from there to our operator."""
    operations = program.graph.operators
    merged_into = defaultdict(list)
    for entry in json.loads((folder / "node_trace_db.json").read_bytes()):
        operator = operations[entry["uid"]["id"] - 1]
        for node in entry["profile_node_ids"]:
            merged_into[node["node_id"]].append(operator)
    layers = json.loads((folder / "GraphDump/final_graph_topology.json").read_bytes())["Layers"]
    nodes = []
    for name in layers:
        _, node, _, number = name.split("_")
        nodes.append(int(node))
        # For a few graphs the trace is empty. A node that was not merged has its operator's number.
        if int(number) > 0 and not merged_into[int(node)]:
            merged_into[int(node)].append(operations[int(number) - 1])
    cycles: Cycles = defaultdict(Counter)
    main = operations[0]
    for layer, engine, count in OPERATION.findall(log):
        # The one that reads the most does the work: the layer, and not its padding. A copy that
        # the driver added counts for the operator before it.
        merged = merged_into[nodes[int(layer)]]
        main = max(merged, key=lambda operator: len(operator.inputs), default=main)
        cycles[main][ENGINES.get(engine, engine)] += int(count)
    return dict(cycles)
