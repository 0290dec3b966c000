"""`quantkit export` of a pipeline: each of its models, if the program as a whole is fit."""

from pathlib import Path

from quantkit.commands.export import check_fit, export
from quantkit.report.decision import run_decision
from quantkit.run.destination import check_export_destination
from quantkit.run.export_file import Export
from quantkit.run.reading import model_folders
from quantkit.run.stored import StoredRun, read_run


def export_folders(run: Path, name: str, out: Path | None) -> dict[str, Path]:
    """Return the folder of each model's export."""
    return {
        model: out / model if out else path / name for model, path in model_folders(run).items()
    }


def export_pipeline(
    run: StoredRun,
    name: str,
    out: Path | None,
    python: Path | None,
    allow_unfit: bool,
    scratch: Path,
) -> Export:
    """Return the checks and notes of all models. Each folder has its own export.json."""
    decided = run_decision(run.folder, run.recipe, run.report)
    overridden, folders = (
        check_fit(run, decided, allow_unfit),
        export_folders(run.folder, name, out),
    )
    for folder in folders.values():
        check_export_destination(folder)
    results = {}
    for model, folder in folders.items():
        (scratch / model).mkdir()
        # A model alone may look worse than the program is, whose decision counts.
        own = read_run(run.folder / model)
        results[model] = export(own, name, folder, python, True, scratch / model)
    parts = results.items()
    return Export(
        **dict(decided),
        overridden=overridden,
        format=name,
        model_sha256=run.encodings.model_sha256,
        files=[f"{model}/{file}" for model, each in parts for file in each.files],
        checks=[check.of_model(model) for model, each in parts for check in each.checks],
        notes=[f"{model}: {note}" for model, each in parts for note in each.notes],
        digests={},
        built_later=[],
    )
