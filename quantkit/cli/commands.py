"""The commands. Each imports what it needs when it runs, so that --help is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

import quantkit
from quantkit.cli.flags import ALL, recipe_flags

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"quantkit {quantkit.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantize a float model to 8 bits for an edge NPU, and learn what that cost.

    Exit status: 0 done, 2 bad input or usage, 3 a fault in quantkit.
    """


@app.command()
@recipe_flags(*ALL)
def calibrate(
    *,
    recipe: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Read settings from this file. Default: quantkit.toml."),
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Quantize a float model, and report what that cost."""
    from quantkit.report.terminal import run_view, show

    run = quantkit.calibrate(recipe=recipe, **options)
    if json:
        print((run.report or run.encodings).model_dump_json(indent=1))
    else:
        show(run_view(run.report, run.model_path))


@app.command()
@recipe_flags("input_shape", "outputs", "target", "max_memory")
def inspect(
    model: Annotated[Path, typer.Argument(help="A float or quantized ONNX model.")],
    *,
    json: Json = False,
    **options: Any,
) -> None:
    """Show a model's tensors and operators, and check its shapes."""
    from quantkit.report.terminal import inspection_view, show

    found = quantkit.inspect(model, **options)
    if json:
        print(found.model_dump_json(indent=1))
    else:
        show(inspection_view(found))
