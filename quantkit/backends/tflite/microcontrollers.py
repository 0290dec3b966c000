"""The further steps of an export for a microcontroller, with an Ethos-U or without."""

import csv
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantkit.backends.backend import DeviceModel, Exported, Workspace
from quantkit.backends.checks import Reference, check_none
from quantkit.backends.tflite.platforms import Platform, micro_lacks
from quantkit.backends.tflite.refusals import LAYERS
from quantkit.backends.tflite.resolver import write_resolver
from quantkit.backends.tflite.writer import Graph
from quantkit.backends.toolchain import Toolchain, ToolchainError, load_outputs, save_feeds
from quantkit.formatting import count_text, either, listed, tally
from quantkit.run.export_file import to_device
from quantkit.run.records.common import Check

# The vendors' Python packages, which run in processes of their own.
SCRIPTS = Path(__file__).with_name("scripts")
VELA = Toolchain("ethos-u", "ethosu", SCRIPTS, "run `pip install 'quantkit[ethos-u]'`")
MICRO = Toolchain(
    "tflite-micro", "tflite_micro", SCRIPTS, "run `pip install 'quantkit[tflite-micro]'`"
)

COMPILED, LOG, MICRO_LOG = "model_vela.tflite", "vela.log", "micro.log"
MEMORIES = ("sram", "dram", "on_chip_flash", "off_chip_flash")
BUILTINS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPES = {number: name for name, number in vars(schema.TensorType).items() if name.isupper()}
WIDE_SOFTMAX = 512  # TFLite Micro aborts if the exponentials of a row add up to this.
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
class CpuOperator:
    """An operator that the NPU does not run, with the name and the type of its result."""

    code: str
    result: str
    dtype: np.dtype[Any]

    @property
    def is_integer_layer(self) -> bool:
        return self.code in (*LAYERS, "BATCH_MATMUL") and self.dtype != np.float32


@dataclass(frozen=True)
class VelaReport:
    settings: str  # the NPU and the memory system, on which the estimates depend
    estimates: dict[str, int]
    npu_operators: int
    ports: list[str]  # the names of the inputs and then the outputs, in the file's order
    on_cpu: list[CpuOperator]


def for_ethos_u(
    model: DeviceModel, graph: Graph, platform: Platform, reference: Reference, workspace: Workspace
) -> Exported:
    """Compile the model with Arm's Vela, and check its report and what it leaves to the CPU."""
    if not VELA.python(workspace.python):
        note = f"The file was not compiled for the NPU. {VELA.how_to_install}"
        return Exported(model, notes=[note])
    file = workspace.folder / model.files[0]
    report = compile_with_vela(file, platform.ethos_u, workspace.scratch, workspace.python)
    write_c_array(workspace.folder / COMPILED)
    layers = [each.result for each in report.on_cpu if each.is_integer_layer]
    ports = [port.name for port in (*model.inputs, *model.outputs)]
    checks = [
        check_none("integer layers that Vela leaves to the CPU", layers),
        Check(
            name="the inputs and outputs of Vela's file",
            passed=report.ports == ports,
            found=listed(report.ports),
            limit=listed(ports),
        ),
    ]
    codes = [each.code for each in report.on_cpu]
    on_cpu = f"{tally(codes)} ({LOG} says why)" if codes else "nothing"
    notes = [
        f"Vela gives the NPU {count_text(report.npu_operators, 'step')}. The CPU runs {on_cpu}.",
        f"The file for the chip is {COMPILED}; model_data.c holds the same bytes. Vela computes no "
        f"outputs, so the checks are of {file.name}.",
    ]
    if platform.has_micro:
        lacking = [each.code for each in report.on_cpu if micro_lacks(each.code, each.dtype)]
        checks.append(check_none("operators for the CPU that TFLite Micro lacks", lacking))
        ran = _run_beside_npu(model, graph, codes, reference, workspace)
        model, checks = ran.device, [*checks, *ran.checks]
        notes += [*ran.notes, write_resolver(workspace.folder, ["ETHOSU", *codes])]
    model = replace(model, estimates=report.estimates, estimated_by=report.settings)
    return Exported(replace(model, files=[COMPILED], cpu_operators=codes), checks, notes)


def for_micro(
    model: DeviceModel, graph: Graph, reference: Reference, workspace: Workspace
) -> Exported:
    """Write the model as a C array, and run it in TFLite Micro."""
    write_c_array(workspace.folder / model.files[0])
    ran = _run_in_micro(model, graph, reference, workspace)
    codes = (operator.code for operator in graph.operators)
    return replace(ran, notes=[*ran.notes, write_resolver(workspace.folder, codes)])


def _run_beside_npu(
    model: DeviceModel,
    graph: Graph,
    on_cpu: Collection[str],
    reference: Reference,
    workspace: Workspace,
) -> Exported:
    """Run the whole file in TFLite Micro, which must then stand in for the NPU too."""
    results = ((each.code, each.outputs[0]) for each in graph.operators)
    lacking = {code for code, result in results if micro_lacks(code, result.dtype)}
    if lacking:
        note = f"TFLite Micro was not run, as it has no {either(sorted(lacking))} for this file."
        return Exported(model, notes=[note])
    # `--python` names the Python that has Vela.
    ran = _run_in_micro(model, graph, reference, replace(workspace, python=None))
    softmaxes = (each.outputs[0] for each in graph.operators if each.code == "SOFTMAX")
    is_wide = any(each.encoding and each.shape[-1] >= WIDE_SOFTMAX for each in softmaxes)
    has_stopped = ran.checks and ran.device is model
    if has_stopped and is_wide and "SOFTMAX" not in on_cpu:
        note = (
            f"The file was not checked in TFLite Micro, which stopped ({MICRO_LOG}). Its SOFTMAX "
            "does so where no class stands out, but on the chip the NPU runs that operator."
        )
        return Exported(model, notes=[note])
    return ran


def _run_in_micro(
    model: DeviceModel, graph: Graph, reference: Reference, workspace: Workspace
) -> Exported:
    """If it gives outputs, they become the golden ones. If not, the model stays as it is."""
    if not MICRO.python(workspace.python):
        return Exported(model, notes=[f"TFLite Micro was not run. {MICRO.how_to_install}"])
    file, scratch = workspace.folder / model.files[0], workspace.scratch
    save_feeds(scratch, [to_device(model.inputs, feed) for feed in reference.feeds])
    arena = SPARE_ARENA + sum(tensor.size * tensor.dtype.itemsize for tensor in graph.names)
    try:
        log = MICRO.run(
            "run_micro.py", scratch, file, len(model.outputs), arena, python=workspace.python
        )
    except ToolchainError as error:
        if "ModuleNotFoundError" in error.log:
            raise
        file.with_name(MICRO_LOG).write_text(str(error), encoding="utf-8")
        found = f"it stops ({MICRO_LOG} says why)"
        check = Check(name="the file in TFLite Micro", passed=False, found=found, limit="it runs")
        return Exported(model, [check])
    outputs = load_outputs(scratch, model.outputs)
    estimates = {"model_bytes": file.stat().st_size}
    if used := re.search(r"Arena allocation total (\d+) bytes", log):
        estimates["arena_bytes"] = int(used[1])
    model = replace(
        model,
        runtime="TFLite Micro",
        golden_outputs=outputs,
        estimates=estimates,
        estimated_by="TFLite Micro's reference kernels, on the computer that made the export",
    )
    return Exported(model, [reference.check_accuracy(outputs, "TFLite Micro")])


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
    on_cpu = []
    for operator in graph.operators:
        entry = result.operatorCodes[operator.opcodeIndex]
        code = BUILTINS[max(entry.builtinCode, entry.deprecatedBuiltinCode)]
        output = graph.tensors[operator.outputs[0]]
        if code != "CUSTOM":  # Vela replaces all that the NPU runs by custom operators.
            name = output.name.decode(errors="replace")
            on_cpu.append(CpuOperator(code, name, np.dtype(TYPES[output.type].lower())))
    return VelaReport(
        f"Vela, for {npu} with {summary['system_config']} and {summary['memory_mode']}",
        estimates,
        int(on_npu[1]) if on_npu else 0,
        [graph.tensors[index].name.decode() for index in (*graph.inputs, *graph.outputs)],
        on_cpu,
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
