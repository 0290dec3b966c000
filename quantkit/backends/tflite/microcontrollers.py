"""The further steps of an export for a microcontroller, with an Ethos-U or without."""

import csv
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from quantkit.backends.backend import DeviceModel, Exported, Workspace
from quantkit.backends.checks import Reference, check_none
from quantkit.backends.tflite.refusals import LAYERS
from quantkit.backends.tflite.writer import Graph
from quantkit.backends.toolchain import Toolchain, load_outputs, save_feeds
from quantkit.formatting import count_text, listed, tally
from quantkit.run.export_file import to_device
from quantkit.run.records.common import Check

# The vendors' Python packages, which run in processes of their own.
SCRIPTS = Path(__file__).with_name("scripts")
VELA = Toolchain("ethos-u", "ethosu", SCRIPTS, "run `pip install 'quantkit[ethos-u]'`")
MICRO = Toolchain(
    "tflite-micro", "tflite_micro", SCRIPTS, "run `pip install 'quantkit[tflite-micro]'`"
)

COMPILED, LOG = "model_vela.tflite", "vela.log"
MEMORIES = ("sram", "dram", "on_chip_flash", "off_chip_flash")
BUILTINS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
SPARE_ARENA = 2**24  # bytes, for the interpreter's own records and scratch buffers

BYTES_PER_LINE = 16
HEADER = """\
/* The bytes of {name}. Written by quantkit. */
#ifndef QUANTKIT_MODEL_DATA_H
#define QUANTKIT_MODEL_DATA_H

#define MODEL_DATA_SIZE {size}UL

#ifdef __cplusplus
extern "C" {{
#endif
extern const unsigned char model_data[MODEL_DATA_SIZE];
#ifdef __cplusplus
}}
#endif

#endif
"""
SOURCE = """\
/* Written by quantkit. The runtime reads the array in place, so it must stay aligned. */
#include "model_data.h"

#if defined(__GNUC__)
__attribute__((aligned(16)))
#elif defined(__cplusplus)
alignas(16)
#else
_Alignas(16)
#endif
const unsigned char model_data[MODEL_DATA_SIZE] = {
"""


@dataclass(frozen=True)
class VelaReport:
    settings: str  # the NPU and the memory system, on which the estimates depend
    estimates: dict[str, int]
    npu_operators: int
    ports: list[str]  # the names of the inputs and then the outputs, in the file's order
    on_cpu: list[str]  # the operators that the NPU does not run
    integer_layers_on_cpu: list[str]  # by the name of the result


def for_ethos_u(model: DeviceModel, npu: str, workspace: Workspace) -> Exported:
    """Compile the model with Arm's Vela, and check its report."""
    if not VELA.python(workspace.python):
        note = f"The file was not compiled for the NPU. {VELA.how_to_install}"
        return Exported(model, notes=[note])
    file = workspace.folder / model.files[0]
    report = compile_with_vela(file, npu, workspace.scratch, workspace.python)
    write_c_array(workspace.folder / COMPILED)
    check = check_none("integer layers that Vela leaves to the CPU", report.integer_layers_on_cpu)
    on_cpu = f"{tally(report.on_cpu)} ({LOG} says why)" if report.on_cpu else "nothing"
    notes = [
        f"The NPU runs {count_text(report.npu_operators, 'operator')}. The CPU runs {on_cpu}.",
        f"Ship {COMPILED}; model_data.c holds the same bytes. Vela computes no outputs, so the "
        f"checks are of {file.name}.",
    ]
    ports = [port.name for port in (*model.inputs, *model.outputs)]
    order = Check(
        name="the inputs and outputs of Vela's file",
        passed=report.ports == ports,
        found=listed(report.ports),
        limit=listed(ports),
    )
    model = replace(model, estimates=report.estimates, estimated_by=report.settings)
    return Exported(replace(model, files=[COMPILED]), [check, order], notes)


def for_micro(
    model: DeviceModel, graph: Graph, reference: Reference, workspace: Workspace
) -> Exported:
    """Write the model as a C array, and run it in TFLite Micro."""
    file = workspace.folder / model.files[0]
    write_c_array(file)
    if not MICRO.python(workspace.python):
        return Exported(model, notes=[f"TFLite Micro was not run. {MICRO.how_to_install}"])
    save_feeds(workspace.scratch, [to_device(model.inputs, feed) for feed in reference.feeds])
    arena = SPARE_ARENA + sum(tensor.size * tensor.dtype.itemsize for tensor in graph.names)
    log = MICRO.run(
        "run_micro.py", workspace.scratch, file, len(model.outputs), arena, python=workspace.python
    )
    outputs = load_outputs(workspace.scratch, model.outputs)
    estimates = {"model_bytes": file.stat().st_size}
    if used := re.search(r"Arena allocation total (\d+) bytes", log):
        estimates["arena_bytes"] = int(used[1])
    codes = ", ".join(sorted({operator.code for operator in graph.operators}))
    model = replace(
        model,
        runtime="TFLite Micro",
        golden_outputs=outputs,
        estimates=estimates,
        estimated_by="TFLite Micro's reference kernels, on the computer that made the export",
    )
    checks = [reference.check_accuracy(outputs, "TFLite Micro")]
    return Exported(model, checks, [f"Add these operators to the resolver: {codes}."])


def compile_with_vela(model: Path, npu: str, scratch: Path, python: Path | None) -> VelaReport:
    """Write the compiled file and the log beside the model."""
    shutil.copyfile(model, scratch / model.name)
    # Not with --show-cpu-operations: Vela 5.2 can crash as it makes that list.
    arguments = (model.name, "--accelerator-config", npu, "--output-dir", "vela")
    log = VELA.run("run_vela.py", scratch, *arguments, python=python)
    model.with_name(LOG).write_text(log, encoding="utf-8")
    compiled = shutil.copyfile(scratch / "vela" / COMPILED, model.with_name(COMPILED))
    [summary_file] = (scratch / "vela").glob("*_summary_*.csv")
    [summary] = csv.DictReader(summary_file.read_text(encoding="utf-8").splitlines())
    kibibytes = {f"{name}_bytes": float(summary[f"{name}_memory_used"]) for name in MEMORIES}
    estimates = {"npu_cycles": round(float(summary["cycles_total"]))}
    estimates |= {name: round(size * 1024) for name, size in kibibytes.items() if size}
    on_npu = re.search(r"^NPU operators = (\d+)", log, re.MULTILINE)
    result = schema.ModelT.InitFromPackedBuf(compiled.read_bytes())
    graph = result.subgraphs[0]
    on_cpu, integer_layers = [], []
    for operator in graph.operators:
        entry = result.operatorCodes[operator.opcodeIndex]
        code = BUILTINS[max(entry.builtinCode, entry.deprecatedBuiltinCode)]
        output = graph.tensors[operator.outputs[0]]
        if code != "CUSTOM":  # Vela replaces all that the NPU runs by custom operators.
            on_cpu.append(code)
        if code in (*LAYERS, "BATCH_MATMUL") and output.type != schema.TensorType.FLOAT32:
            integer_layers.append(output.name.decode(errors="replace"))
    return VelaReport(
        f"Vela, for {npu} with {summary['system_config']} and {summary['memory_mode']}",
        estimates,
        int(on_npu[1]) if on_npu else 0,
        [graph.tensors[index].name.decode() for index in (*graph.inputs, *graph.outputs)],
        on_cpu,
        integer_layers,
    )


def write_c_array(model: Path) -> None:
    """Write model_data.h and model_data.c beside the model, for a chip with no file system."""
    data = model.read_bytes()
    header = HEADER.format(name=model.name, size=len(data))
    model.with_name("model_data.h").write_text(header, encoding="ascii")
    with model.with_name("model_data.c").open("w", encoding="ascii") as source:
        source.write(SOURCE)
        for start in range(0, len(data), BYTES_PER_LINE):
            line = data[start : start + BYTES_PER_LINE].hex(",").replace(",", ",0x")
            source.write(f"0x{line},\n")
        source.write("};\n")
