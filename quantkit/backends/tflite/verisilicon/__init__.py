"""Check a uint8 file on VeriSilicon's NPU, which an RV1126 has, with its driver and simulator."""

import json
import logging
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from quantkit.backends.backend import DeviceModel, Exported, Workspace
from quantkit.backends.checks import Reference
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.tflite.checks import MOST_STEPS, StepComparison, steps_check
from quantkit.backends.tflite.platforms import PLATFORMS
from quantkit.backends.tflite.verisilicon.program import TRANSLATED, Program
from quantkit.backends.tflite.verisilicon.simulator import (
    HOW_TO_INSTALL,
    NAME,
    SHADER,
    Cycles,
    Simulator,
    installed_sdk,
)
from quantkit.backends.tflite.writer import Graph
from quantkit.backends.toolchain import ToolchainError
from quantkit.formatting import count_text, either, listed, tally
from quantkit.graph.network import Network
from quantkit.quant.encoding import Encodings
from quantkit.run.export_file import to_device, to_model
from quantkit.run.records.common import Check

PROFILE, LOG = "verisilicon.json", "verisilicon.log"
SIMULATED_VALUES = 2**22  # of all operators and samples. Each million takes a few seconds.

log = logging.getLogger(__name__)


def check_on_npu(
    model: DeviceModel, graph: Graph, chip: ChipModel, reference: Reference, workspace: Workspace
) -> Exported:
    sdk, unknown = installed_sdk(), {operator.code for operator in graph.operators} - TRANSLATED
    if not sdk:
        return Exported(model, notes=[f"The check in {NAME} was not run. {HOW_TO_INSTALL}"])
    if not shutil.which("g++"):
        return Exported(model, notes=[f"The check in {NAME} was not run, as it needs g++."])
    if unknown:
        reason = f"quantkit cannot give it {either(sorted(unknown))}"
        return Exported(model, notes=[f"The check in {NAME} was not run, as {reason}."])
    simulator = Simulator.build(sdk, workspace.scratch)
    try:
        return _simulated(simulator, model, graph, chip, reference, workspace)
    except ToolchainError as error:
        (workspace.folder / LOG).write_text(error.log, encoding="utf-8")
        failed = Check(name=f"errors in {NAME}", passed=False, found=f"1 (see {LOG})", limit="0")
        return Exported(model, [failed])


def _simulated(
    simulator: Simulator,
    model: DeviceModel,
    graph: Graph,
    chip: ChipModel,
    reference: Reference,
    workspace: Workspace,
) -> Exported:
    """Run the graph twice, since the driver merges operators only if their results stay inside."""
    core = PLATFORMS[chip.target.platform].verisilicon
    size = sum(operator.outputs[0].size for operator in graph.operators)
    reference = reference.last(max(SIMULATED_VALUES // size, 1))
    samples = [list(to_device(model.inputs, feed).values()) for feed in reference.feeds]
    comparison, program = npu_comparison(graph, chip.network, chip.encodings), Program.of(graph)
    inner = Program.showing(graph, comparison.tensors) if comparison.tensors else None
    log.info(
        "Running %s in %s. A large model takes minutes.", count_text(len(samples), "sample"), NAME
    )
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(simulator.run, inner, core, samples[:1]) if inner else None
        whole = simulator.run(program, core, samples)
    outputs = [to_model(model.outputs, arrays) for arrays in whole.outputs]
    checks = [reference.check_accuracy(outputs, NAME)]
    if shown:
        steps = comparison.steps(shown.result().outputs[0], reference.feeds[0])
        checks.append(steps_check(NAME, [steps], most_steps(graph)))

    profile = json.dumps({"core": core, "operators": _rows(program, whole.cycles)}, indent=1)
    (workspace.folder / PROFILE).write_text(profile + "\n", encoding="utf-8")
    total = sum(cycles.total() for cycles in whole.cycles.values())
    model = replace(model, estimates={"npu_cycles": total}, estimated_by=f"{NAME}, for {core}")
    return Exported(model, checks, [_time_note(whole.cycles), _shader_note(program, whole.cycles)])


def npu_comparison(graph: Graph, network: Network, encodings: Encodings) -> StepComparison:
    """The driver makes one table of `x * Sigmoid(x)`, and never computes the Sigmoid's result."""
    rounded = dict(encodings.tensors)
    for gate in (node for node in network.nodes if node.op == "Sigmoid"):
        product = network.sole_reader(gate.output)
        if product and product.op == "Mul" and gate.inputs[0] in product.inputs:
            rounded.pop(gate.output, None)
    return StepComparison(graph, network, replace(encodings, tensors=rounded))


def most_steps(graph: Graph) -> int:
    """A Relu6 that saturation does not replace is a coarse table, which rounds off its corner."""
    clamps = {each.options.get("fusedActivationFunction", each.code) for each in graph.operators}
    return MOST_STEPS[8] + ("RELU6" in clamps)


def _rows(program: Program, cycles: Cycles) -> list[dict[str, object]]:
    return [
        {"operator": each.code, "for": program.graph.purposes[each], "cycles": cycles.get(each, {})}
        for each in program.graph.operators
    ]


def _time_note(cycles: Cycles) -> str:
    by_engine = sum(cycles.values(), Counter[str]())
    total = by_engine.total()
    shares = [f"{count / total:.1%} on the {engine}" for engine, count in by_engine.most_common()]
    return (
        f"{NAME} estimates {total:,} cycles{': ' if shares else ''}{', '.join(shares)}. {PROFILE} "
        "has each operator's engine and cycles. No board was used."
    )


def _shader_note(program: Program, cycles: Cycles) -> str:
    slow = [operator for operator in program.graph.operators if SHADER in cycles.get(operator, ())]
    if not slow:
        return "No operator runs on the NPU's slow shader."
    names = list(dict.fromkeys(program.graph.purposes[operator] for operator in slow))
    return (
        f"The NPU's slow shader runs {tally(operator.code for operator in slow)}, for "
        f"{listed(names)}. Its cycles are only a count of the values, and so are too low."
    )
