"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import quantkit
from quantkit.cli.flags import (
    HEADINGS,
    LIMITS,
    SAMPLES,
    TASK,
    WRITTEN,
    GroupedCommand,
    recipe_flags,
)
from quantkit.formatting import either
from quantkit.recipe import FEEDING_OPTIONS, MODEL_NAME, Limits
from quantkit.recipe.registry import BACKENDS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
LIMIT_MISSED = 1
FOR_OBSERVING = [
    name
    for name, heading in HEADINGS.items()
    if heading not in (TASK, LIMITS) and name not in ("out", "statistics", "pipeline")
]
RecipeFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Read settings from this file. Default: quantkit.toml."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MarkdownFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write Markdown.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"quantkit {quantkit.__version__}")
        raise typer.Exit


def _models(given: list[str] | None, is_pipeline: bool) -> str | dict[str, str] | None:
    """Return the file of --model, or the files of a pipeline by name. A file's name may hold =."""
    pairs = [text.partition("=") for text in given or ()]
    are_named = [MODEL_NAME.fullmatch(name) and file for name, _, file in pairs]
    if not given or not all(are_named) or (os.path.exists(given[0]) and not is_pipeline):
        if given and len(given) > 1 and (is_pipeline or any(are_named)):
            raise quantkit.QuantkitError("give each model of a pipeline as --model NAME=FILE.")
        return given[-1] if given else None
    models = {name: file for name, _, file in pairs}
    if len(models) < len(pairs):
        raise quantkit.QuantkitError("two models have the same name. Give each its own.")
    return models


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantize a float model to 8 bits for an edge NPU, and measure the loss in accuracy.

    Exit status: 0 done, 1 a limit was not met or the model must not ship, 2 bad input or a run
    that cannot be judged, 3 a bug in quantkit.
    """


@app.command(cls=GroupedCommand)
@recipe_flags(*HEADINGS)
def calibrate(
    more: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    *,
    recipe: RecipeFile = None,
    json: Json = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Print all findings, outputs, steps and rewrites.")
    ] = False,
    **options: Any,
) -> None:
    """Quantize a float model, and report the loss in accuracy.

    \b
    A detector that takes letterboxed pixels from 0 to 1:
      quantkit calibrate --model detector.onnx --dataset images/ \\
          --mean 0 --std 255 --resize letterbox --pad-value 114

    \b
    A classifier for the RK3588, allowed to lose 1 point of top-1 at most:
      quantkit calibrate --model classifier.onnx --dataset dataset.txt \\
          --mean 127.5 --std 127.5 --target rk3588 \\
          --labels labels.txt --max-drop 1
    """
    from quantkit.report.views.run import run_view
    from quantkit.report.views.terminal import show

    if more:  # A shell expands --statistics *.npz into several arguments.
        if not options["statistics"]:
            raise quantkit.QuantkitError(
                f"unexpected argument {more[0]!r}. Give the model with --model, and the samples "
                "with --dataset."
            )
        options["statistics"] += more
    options["model"] = _models(options["model"], is_pipeline=bool(options["pipeline"]))
    with redirect_stdout(sys.stderr if json else sys.stdout):  # The user's code may print.
        run = quantkit.calibrate(recipe=recipe, **options)
    if json:
        result = run.report.without_pictures() if run.report else run.encodings
        print(result.model_dump_json(indent=1))
    else:
        show(run_view(run, verbose))
    checks = run.report.checks if run.report else []
    if not all(check.passed for check in checks) and not quantkit.gate(run, recipe=run.recipe):
        raise typer.Exit(LIMIT_MISSED)


@app.command(cls=GroupedCommand)
@recipe_flags(*FOR_OBSERVING)
def observe(
    *,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Observe only shard I of N.", rich_help_panel=SAMPLES)
    ] = "1/1",
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Default: statistics-I-of-N.npz.", rich_help_panel=WRITTEN
        ),
    ] = None,
    recipe: RecipeFile = None,
    **options: Any,
) -> None:
    """Write the statistics of the samples, for calibrate --statistics.

    \b
    The third of eight shards, with the options of the later calibration:
      quantkit observe --model detector.onnx --dataset dataset.txt \\
          --mean 0 --std 255 --shard 3/8

    \b
    Then, with the files of all eight:
      quantkit calibrate --model detector.onnx --dataset dataset.txt \\
          --mean 0 --std 255 --statistics statistics-*.npz
    """
    options["model"] = _models(options["model"], is_pipeline=False)
    print(f"Wrote {quantkit.observe_shard(shard=shard, out=out, recipe=recipe, **options)}.")


@app.command()
@recipe_flags("input_shape", "outputs", "max_memory")
def inspect(
    model: Annotated[Path, typer.Argument(help="An ONNX, TFLite, ncnn or Paddle model.")],
    *,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[,NAME...]", help="The chip, or several to compare. Default: uint8."
        ),
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Show a model's tensors and operators, and check its shapes.

    \b
    What each chip would refuse or leave to its CPU:
      quantkit inspect model.onnx --target rv1106,rk3588,ethos-u85
    """
    from quantkit.report.views.terminal import choice_view, inspection_view, show
    from quantkit.run.records.common import TargetChoice

    result = quantkit.inspect(model, target=target, **options)
    if json:
        print(result.model_dump_json(indent=1))
    else:
        show(choice_view(result) if isinstance(result, TargetChoice) else inspection_view(result))


@app.command()
@recipe_flags("dataset", *FEEDING_OPTIONS)
def compare(
    first: Annotated[Path, typer.Argument(help="A model, usually the float one, or a run folder.")],
    second: Annotated[
        Path | None,
        typer.Argument(help="A model, a run folder, or a folder of dumps."),
    ] = None,
    *,
    min_sqnr: Annotated[
        float, typer.Option(metavar="DB", help="The SQNR under which two tensors diverge.")
    ] = 15,
    export: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The export that the board ran, if it is not in the run."),
    ] = None,
    recipe: RecipeFile = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Find the first tensor at which two models diverge, or judge a board's answer.

    A run folder stands for its quantized model, and gives the samples and their preprocessing. A
    run folder alone is compared with its own float model.

    \b
    A board's outputs for the golden inputs, saved as output_0.bin, 1/output_0.bin and so on:
      quantkit compare quantkit-out dumps/

    The folder may also hold input_0.bin: what the firmware made of golden/raw/sample_0.bin.
    """
    from quantkit.report.views.terminal import comparison_view, show

    comparison = quantkit.compare(
        first, second, min_sqnr=min_sqnr, export=export, recipe=recipe, **options
    )
    if json:
        print(comparison.model_dump_json(indent=1))
    else:
        show(comparison_view(comparison))
    raise typer.Exit(0 if comparison else LIMIT_MISSED)


@app.command()
def diff(
    run_a: Annotated[Path, typer.Argument(help="A run folder, usually the earlier one.")],
    run_b: Annotated[Path, typer.Argument(help="Another run folder.")],
    more: Annotated[
        list[Path] | None, typer.Argument(help="More run folders, for a table with a row for each.")
    ] = None,
    *,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML page.")] = None,
    markdown: MarkdownFile = None,
    json: Json = False,
) -> None:
    """Show what differs between two runs or more, and which is better."""
    from quantkit.files.text import write_text
    from quantkit.report.views.diff import diff_markdown, diff_view
    from quantkit.report.views.terminal import show

    result = quantkit.diff(run_a, run_b, *more or ())
    if html:
        from quantkit.report.views.html import diff_page  # matplotlib is slow to import.

        write_text(html, diff_page(result))
    if markdown:
        write_text(markdown, diff_markdown(result))
    if json:
        print(result.model_dump_json(indent=1))
    else:
        show(diff_view(result))


@app.command()
@recipe_flags(*Limits.model_fields)
def gate(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    *,
    baseline: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Fail if the result is worse than this run.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's export, if it is not in the run.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: MarkdownFile = None,
    recipe: RecipeFile = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Check a run against limits, for CI."""
    from quantkit.report.views.ci import error_as_verdict, write_verdict
    from quantkit.report.views.terminal import show, verdict_view

    try:
        verdict = quantkit.gate(run, baseline=baseline, recipe=recipe, export=export, **options)
    except quantkit.QuantkitError as error:
        # Overwrite the files, which may still say that an earlier run passed.
        write_verdict(error_as_verdict(error), junit, markdown)
        raise
    write_verdict(verdict, junit, markdown)
    if json:
        print(verdict.model_dump_json(indent=1))
    else:
        show(verdict_view(verdict))
    raise typer.Exit(0 if verdict else LIMIT_MISSED)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    *,
    format: Annotated[str, typer.Option(metavar="NAME", help=f"{either(BACKENDS)}.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: FORMAT in the run folder.")
    ] = None,
    python: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The Python that has the vendor's package.")
    ] = None,
    allow_unfit: Annotated[
        bool,
        typer.Option(
            "--allow-unfit", help="Export a run that must not ship, or has an assumed mean."
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Write a run as the files of a vendor's toolchain, and check them in that toolchain."""
    from quantkit.commands.export_pipeline import export_folders
    from quantkit.report.views.terminal import decision_view, export_view, show
    from quantkit.run.export_file import Export, read_contract
    from quantkit.run.folder import EXPORT
    from quantkit.run.reading import read_record

    result = quantkit.export(run, format, out=out, python=python, allow_unfit=allow_unfit)
    if json:
        print(result.model_dump_json(indent=1))
    elif folders := export_folders(run, result.format, out):
        show(decision_view(result, f"The pipeline: {result.verdict}"))
        for model, folder in folders.items():
            own = read_record(folder / EXPORT, Export)
            print()
            show(export_view(folder, own, read_contract(folder), f"{model} alone"))
    else:
        folder = out or run / result.format
        show(export_view(folder, result, read_contract(folder)))
    raise typer.Exit(0 if result else LIMIT_MISSED)


@app.command()
def targets(
    name: Annotated[
        str | None, typer.Argument(help="A target's name or file, to print it.")
    ] = None,
    json: Json = False,
) -> None:
    """List the targets, or print one as a file that you can edit."""
    import tomli_w

    from quantkit.targets.target import BUILT_IN, load_target

    loaded = [load_target(key) for key in ([name] if name else BUILT_IN)]
    if json:
        print(f"[{','.join(target.model_dump_json(indent=1) for target in loaded)}]")
    elif name:
        print(tomli_w.dumps(loaded[0].model_dump(exclude_none=True)), end="")
    else:
        print("\n".join(f"{target.name:18} {target.description}" for target in loaded))
