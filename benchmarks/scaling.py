"""How time and memory grow with a graph's nodes, and with a list's samples."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from measure import QUANTKIT, measure
from onnx import helper, numpy_helper

WIDTH = 8
SHAPE = (1, WIDTH, 8, 8)


def residual_chain(nodes: int) -> onnx.ModelProto:
    """Conv, BatchNormalization, Relu, Conv and Add, repeated."""
    rng, graph_nodes, constants, x = np.random.default_rng(0), [], [], "x"

    def add(op: str, *inputs: str | np.ndarray) -> str:
        names = []
        for item in inputs:
            if not isinstance(item, str):
                constants.append(numpy_helper.from_array(np.float32(item), f"c{len(constants)}"))
            names.append(item if isinstance(item, str) else constants[-1].name)
        graph_nodes.append(helper.make_node(op, names, [f"t{len(graph_nodes)}"]))
        return graph_nodes[-1].output[0]

    while len(graph_nodes) < nodes:
        y = add("Conv", x, rng.normal(0, 0.4, (WIDTH, WIDTH, 1, 1)))
        y = add("Relu", add("BatchNormalization", y, *rng.uniform(0.5, 1, (4, WIDTH))))
        x = add("Add", x, add("Conv", y, rng.normal(0, 0.01, (WIDTH, WIDTH, 1, 1))))
    ends = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, SHAPE)] for n in ("x", x))
    graph = helper.make_graph(graph_nodes, "chain", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def main() -> None:
    print("| job | seconds | peak MB | times the smaller job |\n|---|---|---|---|")
    jobs = {
        "nodes, default effort, with the report": [(500, 32, []), (5000, 32, [])],
        "samples, fast, no report": [
            (5, count, ["--effort=fast", "--no-report"]) for count in (10_000, 100_000)
        ],
    }
    for title, pair in jobs.items():
        first = None
        for nodes, count, options in pair:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                onnx.save(residual_chain(nodes), folder / "model.onnx")
                for index in range(count):
                    values = np.random.default_rng(index).normal(size=SHAPE)
                    np.save(folder / f"{index}.npy", np.float32(values))
                (folder / "list.txt").write_text("".join(f"{i}.npy\n" for i in range(count)))
                files = ["--model", folder / "model.onnx", "--dataset", folder / "list.txt"]
                cost = measure([*QUANTKIT, "calibrate", *files, "--out", folder / "out", *options])
            first = first or cost
            ratios = ", ".join(f"{a / b:.1f}" for a, b in zip(cost[:2], first[:2], strict=True))
            size = nodes if title.startswith("nodes") else count
            print(f"| {size:,} {title} | {cost.seconds:.0f} | {cost.megabytes:.0f} | {ratios} |")


if __name__ == "__main__":
    main()
