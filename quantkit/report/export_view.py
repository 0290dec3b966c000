"""Show an export as terminal text: its checks, its ports as the device has them, and its files."""

import re
from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType

from quantkit.backends.deploy.contract import CONTRACT, Contract, ContractInput
from quantkit.report import layout
from quantkit.report.phrases import figure
from quantkit.report.terminal import checks_view, decision_view
from quantkit.run.export_file import Export
from quantkit.run.folder import DECODE
from quantkit.utils.units import shape_text


def export_view(folder: Path, export: Export, contract: Contract) -> RenderableType:
    files = dict.fromkeys(re.sub("/.*", "/", name) for name in export.files)
    facts = [
        *(("Feed", text) for port in contract.inputs for text in _feeding(port)),
        *(("Decode", text) for text in _decoding(contract)),
        *(("Waived", f"{kind}, by --allow-unfit") for kind in export.overridden),
        ("Wrote", f"{folder}: {', '.join(files)}"),
        *(("Note", note) for note in export.notes),
    ]
    return layout.paragraphs(
        decision_view(export, f"The run: {export.verdict}"),
        *([checks_view(export.checks)] if export.checks else []),
        _ports(contract),
        layout.facts(facts),
    )


def _ports(contract: Contract) -> RenderableType:
    rows = [
        (
            f"{side} {index} {port.name}",
            shape_text(port.shape),
            (port.layout or "-").upper(),
            port.type,
            figure(port.zero_point, "d"),
            figure(port.scale, ".6g"),
        )
        for side, ports in (("in ", contract.inputs), ("out", contract.outputs))
        for index, port in enumerate(ports)
    ]
    return layout.table(("on the device", "shape", "layout", "type", "zp", "scale"), rows)


def _feeding(port: ContractInput) -> Iterator[str]:
    if port.fed_back_from:
        yield f"{port.name!r} with the previous {port.fed_back_from!r}, and with 0.0 at first."
    elif image := port.preprocessing:
        mean, std = (",".join(f"{x:g}" for x in each) for each in (image.mean, image.std))
        values = f"(pixel - {mean}) / {std}" + ", then quantized" * (port.scale is not None)
        if image.mean_and_std_built_in:
            values = "pixels from 0 to 255; mean and std are built in"
        size = f"{image.resize} to {image.width}x{image.height}"
        yield f"{port.name!r} in {image.color.upper()}, {size}, as {values}."


def _decoding(contract: Contract) -> Iterator[str]:
    if (described := contract.postprocessing) and described.tables:
        needs_no_file = contract.decode_file and described.reads == "device"
        source = f", which needs no {DECODE}" if needs_no_file else ""
        yield f"{CONTRACT} describes the {described.task} postprocessing{source}."
