"""`Run`, and every public function except `gate`. Each raises `QuantkitError` on bad input.

A function imports its command when it is called, so that `load` and `diff` need no onnxruntime.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, overload

import onnx
from threadpoolctl import threadpool_limits

from quantkit.data.datasets import Datasets
from quantkit.engine.workers.launcher import launching
from quantkit.errors import QuantkitError
from quantkit.files.folders import temporary_folder
from quantkit.files.paths import FilePath
from quantkit.loading import model_files
from quantkit.recipe import FEEDING_OPTIONS, MODEL_NAME, Recipe
from quantkit.recipe.files import as_recipe, resolve
from quantkit.recipe.values import spelling
from quantkit.report.decision import run_decision, with_decision
from quantkit.report.views.notebook import (
    NotebookChoice,
    NotebookComparison,
    NotebookDiff,
    NotebookOverview,
    NotebookReport,
    NotebookWhatIf,
)
from quantkit.report.views.run import run_view
from quantkit.report.views.terminal import as_text
from quantkit.run.export_file import Export
from quantkit.run.folder import FLOAT_MODEL, QUANTIZED_MODEL, folder_of, is_run
from quantkit.run.reading import check_one_model, model_folders
from quantkit.run.records.common import Inspection
from quantkit.run.records.results import DIVERGENCE_DB, Comparison
from quantkit.run.stored import EncodingsFile, StoredRun, read_run


class TorchModule(Protocol):
    def state_dict(self) -> Any: ...


class OnnxProgram(Protocol):
    @property
    def model_proto(self) -> onnx.ModelProto: ...


Model = FilePath | onnx.ModelProto
AnyModel = Model | TorchModule | OnnxProgram
NO_SAMPLES = "no samples were given. Give a list or a folder with --dataset."


@dataclass(frozen=True, repr=False)
class Run(StoredRun):
    """A run folder that `calibrate` wrote. `report` is None if it was made with `no_report`."""

    folder: Path
    recipe: Recipe
    encodings: EncodingsFile
    report: NotebookReport | None

    @cached_property
    def models(self) -> dict[str, "Run"]:
        """The run of each model of a pipeline, by name. It is empty for a single model."""
        return {name: load(folder) for name, folder in model_folders(self.folder).items()}

    def __repr__(self) -> str:
        return as_text(run_view(self))

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_() if self.report else None

    def what_if(
        self,
        *,
        keep_float: str | Sequence[str] = (),
        tensors: Mapping[str, Any] | None = None,
        dataset: FilePath | Iterable[Any] | None = None,
        samples: int = 32,
    ) -> NotebookWhatIf:
        """Measure the stored model with these options changed, without calibrating again.

        It uses up to `samples` of the report's samples, or of `dataset`. Nothing is written.
        """
        from quantkit.commands.what_if import what_if

        check_one_model(self.folder)
        if samples < 1:
            raise QuantkitError(f"samples cannot be {samples}. Give 1 or more.")
        change = Recipe(keep_float=keep_float, tensors=tensors or {})
        source = Path(dataset) if isinstance(dataset, str | os.PathLike) else dataset
        with _workspace() as scratch, launching(None, scratch) as launcher:
            return NotebookWhatIf(**dict(what_if(self, change, source, samples, launcher)))


def calibrate(
    model: AnyModel | Mapping[str, Model | OnnxProgram] | None = None,
    dataset: FilePath | Iterable[Any] | None = None,
    *,
    eval_dataset: FilePath | Iterable[Any] | None = None,
    recipe: FilePath | Recipe | None = None,
    **options: Any,
) -> Run:
    """Quantize a float model, write the run folder, and return it.

    The model is a file, an `onnx.ModelProto`, or PyTorch's module or `ONNXProgram`. A dataset is a
    list file or a folder, a DataLoader, or any iterable of arrays, batches or paths. `options` are
    the fields of `Recipe`, and override those of `recipe`, which defaults to the `quantkit.toml` or
    `[tool.quantkit]` of the current folder. `labels` may also be a sequence.

    With `pipeline`, `model` is a dict of models by name, and a dataset holds the program's samples.
    """
    from quantkit.commands.calibrate import calibrate

    scheduler = _pop_dask_client(options)
    named = _named_models(model, options)
    if isinstance(model, Mapping) or named:
        model = None
    model, dataset = _as_onnx(model, dataset, options.get("input_shape"))
    settings, datasets = _settings(model, dataset, eval_dataset, recipe, options)
    with _workspace() as scratch, launching(scheduler or settings.scheduler, scratch) as launcher:
        if settings.pipeline or settings.models:
            from quantkit.commands.pipeline import calibrate_pipeline

            calibrate_pipeline(_with_model_files(settings, named, scratch), datasets, launcher)
        else:
            calibrate(_with_model_file(settings, model, scratch), datasets, launcher)
    return load(settings.out)


def observe_shard(
    model: AnyModel | None = None,
    dataset: FilePath | Iterable[Any] | None = None,
    *,
    shard: str = "1/1",
    out: FilePath | None = None,
    recipe: FilePath | Recipe | None = None,
    **options: Any,
) -> Path:
    """Write the statistics of one shard of the samples, for `calibrate(statistics=...)`.

    `options` are those of the calibration. `out` defaults to a name such as statistics-3-of-8.npz.
    """
    from quantkit.commands.observe import observe_shard

    scheduler = _pop_dask_client(options)
    model, dataset = _as_onnx(model, dataset, options.get("input_shape"))
    settings, datasets = _settings(
        model, dataset, options.pop("eval_dataset", None), recipe, options
    )
    if settings.pipeline or settings.models:
        raise QuantkitError("observe takes no pipeline. Give it one model.")
    path = Path(out or f"statistics-{shard.replace('/', '-of-').replace(' ', '')}.npz")
    with _workspace() as scratch, launching(scheduler or settings.scheduler, scratch) as launcher:
        settings = _with_model_file(settings, model, scratch)
        observe_shard(settings, datasets, launcher, shard, path)
    return path


def load(folder: FilePath) -> Run:
    """Open a run folder."""
    run = read_run(Path(folder))
    report = None
    if run.report:
        decided = run.report if run.report.decision else with_decision(run.report)
        report = NotebookReport(**dict(decided))
    return Run(run.folder, run.recipe, run.encodings, report)


@overload
def inspect(
    model: AnyModel,
    *,
    input_shape: Any = None,
    outputs: str | Sequence[str] | None = None,
    target: str | None = None,
    max_memory: str | int | None = None,
) -> Inspection: ...
@overload
def inspect(
    model: AnyModel,
    *,
    input_shape: Any = None,
    outputs: str | Sequence[str] | None = None,
    target: list[str] | tuple[str, ...],
    max_memory: str | int | None = None,
) -> NotebookChoice: ...
def inspect(
    model: AnyModel,
    *,
    input_shape: Any = None,
    outputs: str | Sequence[str] | None = None,
    target: str | list[str] | tuple[str, ...] | None = None,
    max_memory: str | int | None = None,
) -> Inspection | NotebookChoice:
    """Describe a float or a quantized model, and check its shapes without running it.

    With a list of targets, the result has a row for each: what it refuses, what leaves its NPU, the
    size and the estimated time.
    """
    from quantkit.commands.inspect import inspect, inspect_targets

    names = _several_targets(target)
    given, _ = _as_onnx(model, None, input_shape)
    given = _quantized_if_run(given) if isinstance(given, str | os.PathLike) else given

    def inspected(settings: Recipe) -> Inspection | NotebookChoice:
        if names is None:
            return inspect(settings)
        return NotebookChoice(**dict(inspect_targets(settings, names)))

    options = {"input_shape": input_shape, "outputs": outputs, "max_memory": max_memory}
    single = target if names is None else None
    settings = resolve({"model": _model_name(given), "target": single, **options}, Recipe())
    if not isinstance(given, onnx.ModelProto):
        return inspected(settings)
    with _workspace() as scratch:
        return inspected(_with_model_file(settings, given, scratch))


def compare(
    first: Model | Run,
    second: Model | Run | None = None,
    dataset: FilePath | Iterable[Any] | None = None,
    *,
    min_sqnr: float = DIVERGENCE_DB,
    export: FilePath | None = None,
    recipe: FilePath | Recipe | None = None,
    **options: Any,
) -> NotebookComparison:
    """Find where a model diverges from another model, or from tensors dumped for one sample.

    A run, or its folder, stands for its quantized model. A run alone is compared with its own float
    model. Tensors diverge where the SQNR falls under `min_sqnr`. `options` say how samples are fed.
    They override `recipe`, which defaults to that of a model's run, or else of the current folder.

    A run and a folder of a board's outputs give a result that is true if they are a right answer to
    the golden inputs. The folder may also hold the input buffer that the firmware made of the raw
    sample. `export` is the export's folder, if it is not in the run.
    """
    from quantkit.commands.compare_board import with_verdict

    if unused := sorted(options.keys() - FEEDING_OPTIONS):
        raise QuantkitError(f"compare takes no option {unused[0]!r}, only those that feed samples.")
    has_own_samples = any(each is not None for each in (dataset, recipe, *options.values()))
    if export and (has_own_samples or not isinstance(second, str | os.PathLike)):
        raise QuantkitError("--export takes only a run and a folder of dumps. Remove the rest.")
    answer = None if has_own_samples else _board_answer(first, second, export, min_sqnr)
    if answer is not None:
        return answer
    if second is None:
        first, second = _own_float_model(first), first
    reference, other = _quantized_if_run(first), _quantized_if_run(second)
    folders = (model.parent for model in (other, reference) if isinstance(model, Path))
    run = next((load(folder) for folder in folders if is_run(folder)), None)
    is_stored = run is not None and recipe is None
    base = run.recipe if run and is_stored else as_recipe(recipe)
    comparison = _compare_models(reference, other, dataset, base, options, min_sqnr, is_stored)
    if run is None:
        return NotebookComparison(**dict(comparison))
    if not has_own_samples and isinstance(other, Path) and other.is_dir():
        comparison = with_verdict(comparison, run)
    decided = run_decision(run.folder, run.recipe, run.report)
    return NotebookComparison(**dict(comparison) | dict(decided))


@overload
def diff(a: Run | FilePath, b: Run | FilePath) -> NotebookDiff: ...
@overload
def diff(
    a: Run | FilePath, b: Run | FilePath, c: Run | FilePath, /, *more: Run | FilePath
) -> NotebookOverview: ...
def diff(
    a: Run | FilePath, b: Run | FilePath, *more: Run | FilePath
) -> NotebookDiff | NotebookOverview:
    """Show what differs from run `a` to run `b`: settings, metrics, outputs, layers and size.

    With `more` runs, the result has a row for each run: its accuracy, and the memory and cycles of
    its export. It reads only the run folders.
    """
    from quantkit.report.changes import diff
    from quantkit.report.overview import overview

    if more:
        return NotebookOverview(**dict(overview([folder_of(run) for run in (a, b, *more)])))
    return NotebookDiff(**dict(diff(folder_of(a), folder_of(b))))


def export(
    run: Run | FilePath,
    format: str,
    *,
    out: FilePath | None = None,
    python: FilePath | None = None,
    allow_unfit: bool = False,
) -> Export:
    """Write a run as the files of a vendor's toolchain, and check them in it if it is installed.

    `out` defaults to a folder named `format` in the run folder. `python` is the interpreter that
    has the vendor's package. A run that must not ship, or whose preprocessing was only assumed, is
    refused without `allow_unfit`.
    """
    from quantkit.commands.export import export
    from quantkit.commands.export_pipeline import export_pipeline

    stored, name = read_run(folder_of(run)), spelling(format)
    with _workspace() as scratch:
        interpreter = None if python is None else Path(python)
        if model_folders(stored.folder):
            top = None if out is None else Path(out)
            return export_pipeline(stored, name, top, interpreter, allow_unfit, scratch)
        destination = stored.folder / name if out is None else Path(out)
        return export(stored, name, destination, interpreter, allow_unfit, scratch)


def _compare_models(
    first: Path | onnx.ModelProto,
    second: Path | onnx.ModelProto,
    dataset: FilePath | Iterable[Any] | None,
    recipe: Recipe | None,
    options: dict[str, Any],
    min_sqnr: float,
    is_stored: bool,
) -> Comparison:
    """`second` may also be a folder of dumps. `is_stored` says that the recipe is a run's."""
    from quantkit.commands.compare import compare

    scheduler = _pop_dask_client(options)
    proto = first if isinstance(first, onnx.ModelProto) else None
    settings = resolve({"model": _model_name(first), **options}, recipe, proto)
    samples = (settings.eval_dataset or settings.dataset) if dataset is None else dataset
    if samples is None:
        raise QuantkitError(NO_SAMPLES)
    source = Path(samples) if isinstance(samples, str | os.PathLike) else samples
    with _workspace() as scratch, launching(scheduler or settings.scheduler, scratch) as launcher:
        settings = _with_model_file(settings, first, scratch)
        if isinstance(second, onnx.ModelProto):
            second = model_files.save_model(second, scratch, f"second {model_files.IN_MEMORY}")
        return compare(settings, second, source, min_sqnr, launcher, is_stored)


def _board_answer(
    run: Model | Run, dumps: Model | Run | None, export: FilePath | None, min_sqnr: float
) -> NotebookComparison | None:
    """Judge the dumps if they are a board's answer to the golden inputs of the run's export."""
    from quantkit.commands.compare_board import compare_board, run_and_export

    if not (isinstance(run, Run | str | os.PathLike) and isinstance(dumps, str | os.PathLike)):
        return None
    found = run_and_export(folder_of(run), Path(dumps), Path(export) if export else None)
    if not found:
        return None
    with _workspace():
        result = compare_board(*found, Path(dumps), min_sqnr)
    return NotebookComparison(**dict(result))


def _several_targets(target: object) -> list[str] | None:
    """Return the names in a list, or between commas. A file's own name may have a comma."""
    if isinstance(target, str) and "," in target and not os.path.isfile(target):
        return [name.strip() for name in target.split(",") if name.strip()]
    if isinstance(target, list | tuple):
        return [Recipe(target=name).target for name in target]
    return None


def _pop_dask_client(options: dict[str, Any]) -> Any:
    """Remove a Dask client from the options and return it, since a recipe holds only an address."""
    return None if isinstance(options.get("scheduler"), str | None) else options.pop("scheduler")


def _named_models(model: Any, options: dict[str, Any]) -> dict[str, Model]:
    """Return the models of a pipeline, and put their names in the options."""
    if not isinstance(model, Mapping):
        if model is None or not options.get("pipeline"):
            return {}
        stem = Path(model).stem if isinstance(model, str | os.PathLike) else ""
        model = {stem if MODEL_NAME.fullmatch(stem) else "model": model}
    named, tables = {}, dict(options.get("models") or {})
    for name, each in model.items():
        own = tables.get(name, {})
        named[name] = _as_onnx(each, None, own.get("input_shape"))[0] or ""
        tables[name] = own | {"model": _model_name(named[name])}
    options["models"] = tables
    return named


def _with_model_files(settings: Recipe, named: Mapping[str, Model], scratch: Path) -> Recipe:
    models = dict(settings.models)
    for name, model in named.items():
        if isinstance(model, onnx.ModelProto):
            file = model_files.save_model(model, scratch, f"{model_files.IN_MEMORY} {name}")
            models[name] = models[name] | {"model": file}
    return settings.model_copy(update={"models": models})


def _as_onnx(model: AnyModel | None, dataset: Any, input_shape: Any) -> tuple[Model | None, Any]:
    """Export a PyTorch model. The dataset comes back too, since it may be read only once."""
    if isinstance(model, str | os.PathLike | onnx.ModelProto | None):
        return model, dataset
    from quantkit.loading.torch_models import exported, is_torch_model

    if not is_torch_model(model):
        raise QuantkitError(
            f"a {type(model).__name__} is not a model. Give a path, an onnx.ModelProto, or "
            "PyTorch's module or ONNXProgram."
        )
    return exported(model, dataset, Recipe(input_shape=input_shape or {}).input_shape)


def _settings(
    model: Model | None,
    dataset: Any,
    eval_dataset: Any,
    recipe: FilePath | Recipe | None,
    options: dict[str, Any],
) -> tuple[Recipe, Datasets]:
    """Resolve the recipe, and return it with the datasets, which may be paths or in memory."""
    given = {"dataset": dataset, "eval_dataset": eval_dataset, "labels": options.get("labels")}
    in_memory = {
        key: data for key, data in given.items() if not isinstance(data, str | os.PathLike | None)
    }
    on_disk = {key: data for key, data in given.items() if key not in in_memory}
    proto = model if isinstance(model, onnx.ModelProto) else None
    direct = {"model": _model_name(model), **options, "labels": None, **on_disk}
    settings = resolve(direct, as_recipe(recipe), proto)
    settings = settings.model_copy(update=dict.fromkeys(in_memory))
    if (samples := in_memory.get("dataset", settings.dataset)) is None:
        raise QuantkitError(NO_SAMPLES)
    labels = in_memory.get("labels")
    if labels is not None and (isinstance(labels, Mapping) or not isinstance(labels, Iterable)):
        raise QuantkitError("labels= takes a path, or a sequence in the order of the samples.")
    evaluation = in_memory.get("eval_dataset", settings.eval_dataset)
    return settings, Datasets(samples, evaluation, None if labels is None else list(labels))


def _model_name(model: Model | None) -> FilePath | None:
    """Return the model's path, or the name that stands for a model in memory until it is saved."""
    return model_files.IN_MEMORY if isinstance(model, onnx.ModelProto) else model


def _with_model_file(settings: Recipe, model: Model | None, scratch: Path) -> Recipe:
    if not isinstance(model, onnx.ModelProto):
        return settings
    return settings.model_copy(update={"model": model_files.save_model(model, scratch)})


def _quantized_if_run(model: Model | Run) -> Path | onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return model
    if not isinstance(model, Run | str | os.PathLike):
        raise QuantkitError(
            f"compare cannot take a {type(model).__name__} as a model. Give a path, a run or an "
            "onnx.ModelProto; give samples as dataset=."
        )
    path = folder_of(model)
    check_one_model(path)
    return path / QUANTIZED_MODEL if isinstance(model, Run) or is_run(path) else path


def _own_float_model(run: Model | Run) -> Path:
    """Return the float graph that a run stores, since the user's file may have moved or changed."""
    if isinstance(run, Run | str | os.PathLike):
        check_one_model(folder_of(run))
        if is_run(folder_of(run)):
            return folder_of(run) / FLOAT_MODEL
    raise QuantkitError("compare needs two models, or a run folder. Give the second model.")


@contextmanager
def _workspace() -> Iterator[Path]:
    """Yield a scratch folder, and limit BLAS to one thread while it is in use."""
    # Samples run in parallel. BLAS threads would compete with them, and change float rounding.
    with (
        temporary_folder() as scratch,
        threadpool_limits(1),
        model_files.hiding_scratch(scratch),
    ):
        yield scratch
