"""The settings of a run. Flags, recipe files and Python keywords all map to one type, `Recipe`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from quantkit.errors import QuantkitError, located, suggestion
from quantkit.formatting import either, hyphenated, listed
from quantkit.recipe.audio import Audio
from quantkit.recipe.registry import (
    AUDIO_PRESETS,
    BUILT_IN_TASKS,
    OBSERVERS,
    PRESETS,
    SKIPPABLE_STEPS,
)
from quantkit.recipe.values import (
    ByteSize,
    Commas,
    Names,
    Numbers,
    OneOrMore,
    Pairs,
    Patterns,
    PerOutput,
    Shapes,
    Word,
    one_of,
)

Layout = Literal["nchw", "nhwc", "chw", "hwc"]
Resize = Literal["stretch", "letterbox", "letterbox-top-left", "center-crop", "pad-right"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "opencv"]
Effort = Literal["fast", "balanced", "max"]
MODEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
OBSERVER_NAMES = ("auto", *OBSERVERS)
PRESET_NAMES = (*PRESETS, *AUDIO_PRESETS)


class Settings(BaseModel):
    """The base class of option groups. It is immutable and rejects unknown options."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def given(self) -> dict[str, Any]:
        """Return the options that the user set, so that no default is mistaken for a choice."""
        return self.model_dump(exclude_unset=True, exclude_none=True)


def _option(default: Any, metavar: str, description: str, **limits: Any) -> Any:
    return Field(default, title=metavar, description=description, **limits)


class Preprocessing(Settings):
    """The options that convert a sample into the array of one model input."""

    preset: Annotated[str, Word, one_of(PRESET_NAMES)] | None = _option(
        None,
        "NAME",
        f"A usual preprocessing, which other options override: {either(PRESET_NAMES)}.",
    )
    mean: Numbers | None = _option(
        None, "A[,B,C]", "The mean of 0-255 pixels, in --color order. Give --std too."
    )
    std: Numbers | None = _option(
        None, "A[,B,C]", "The divisor, applied after --mean. Default for images: mean 0, std 255."
    )
    color: Annotated[Literal["rgb", "bgr", "pages"], Word] = _option(
        "rgb", "ORDER", "The model's channel order: rgb, bgr, or pages for those of a TIFF."
    )
    resize: Annotated[Resize, Word] = _option(
        "stretch", "MODE", "stretch, letterbox, letterbox-top-left, center-crop or pad-right."
    )
    pad_value: float = _option(0, "PIXEL", "The pixel value of the padding.", ge=0, le=255)
    resize_short: int | None = _option(
        None, "N", "The image's short side before center-crop.", gt=0, le=2**14
    )
    interpolation: Annotated[Interpolation, Word] = _option(
        "bilinear", "MODE", "bilinear, bicubic or nearest (Pillow), or opencv (no antialiasing)."
    )
    white_level: int | None = _option(
        None, "N", "The value of white in 16-bit samples, such as 4095 for 12 bits.", gt=0, lt=2**16
    )
    layout: Annotated[Layout | None, Word] = _option(
        None, "AXES", "nchw, nhwc, chw or hwc. Needed if the input's shape is ambiguous."
    )
    preprocess: str | Callable[[Path], Any] | None = _option(
        None,
        "MODULE:FUNCTION",
        "Your function that reads a sample's path and returns its array or feed.",
    )
    audio: Audio | None = _option(
        None, "KEY=VALUE,...", "The front end for recordings, such as sample-rate=16000."
    )

    @property
    def describes_audio(self) -> bool:
        return self.audio is not None or self.preset in AUDIO_PRESETS

    @property
    def is_stated(self) -> bool:
        """Whether these options say how pixels are normalized."""
        return self.mean is not None or bool(self.preset or self.preprocess)

    @property
    def function_name(self) -> str | None:
        """The name of the `preprocess` function, without its file, because the file may move."""
        if isinstance(self.preprocess, str):
            return self.preprocess.rpartition(":")[2]
        if not self.preprocess:
            return None
        return getattr(self.preprocess, "__name__", type(self.preprocess).__name__)


class TensorOptions(Settings):
    """The user's overrides of the range or the type of one tensor."""

    range: tuple[FiniteFloat, FiniteFloat] | None = None
    type: Annotated[Literal["uint8", "float"], Word] = "uint8"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.range and (self.range[0] >= self.range[1] or self.type == "float"):
            raise ValueError(
                "a range is [low, high], with low < high, and a float tensor has no range"
            )
        if self.range and not 1e-30 < max(map(abs, self.range)) < 1e30:
            raise ValueError("a range must reach between 1e-30 and 1e30, for a float32 scale")
        return self


class Limits(Settings):
    """The limits that a model must meet to pass the gate."""

    min_sqnr: PerOutput = _option(
        {}, "[OUTPUT=]DB", "The minimum SQNR of every output, of one, or of a part such as scores."
    )
    min_cosine: PerOutput = _option(
        {}, "[OUTPUT=]X", "The minimum cosine similarity of every output, or of one."
    )
    max_drop: FiniteFloat | None = _option(
        None, "POINTS", "The maximum drop of the task metric; in dB for PSNR."
    )
    max_size: ByteSize | None = _option(None, "SIZE", "The maximum size of the quantized file.")
    max_float_layers: int | None = _option(None, "N", "The maximum number of float layers.", ge=0)
    max_cpu_operators: int | None = _option(
        None, "N", "The maximum number of operators on the CPU, without decode.onnx.", ge=0
    )
    max_sram: ByteSize | None = _option(
        None, "SIZE", "The maximum working memory. Only the gate checks it, after an export."
    )
    min_samples: int | None = _option(
        None, "N", "The minimum number of different samples behind the report.", gt=0
    )
    allow_assumed_preprocessing: bool = _option(
        False, "", "Accept a run whose images were fed with the guess --mean 0 --std 255."
    )
    allow_calibration_samples: bool = _option(
        False, "", "Accept a report made on calibration samples."
    )
    allow_silent_outputs: bool = _option(
        False, "", "Accept outputs that never varied, and scores that never passed 0.5."
    )

    @property
    def has_limit(self) -> bool:
        return any(not name.startswith("allow_") for name in self.given().keys() & LIMIT_NAMES)

    @staticmethod
    def merged(*sources: "Limits") -> "Limits":
        """Merge limits. A later source overrides an earlier one, for each limit and output.

        So a limit for all outputs also replaces the earlier limits for single outputs.
        """
        merged: dict[str, Any] = {}
        for source in sources:
            for key, value in source.given().items():
                if key in Limits.model_fields:
                    is_partial = isinstance(value, dict) and "" not in value
                    merged[key] = merged.get(key, {}) | value if is_partial else value
        return Limits(**merged)


LIMIT_NAMES = tuple(Limits.model_fields)
PER_MODEL = ("max_cpu_operators", "max_sram")  # The other limits hold for a pipeline as a whole.


class Recipe(Limits, Preprocessing):
    """The settings of a run. Each is a flag, a key of a recipe file, and a keyword."""

    model: Path | None = _option(
        None,
        "FILE",
        "The model: ONNX, TFLite, ncnn .param or Paddle. Default: the only .onnx here.",
    )
    dataset: Path | None = _option(
        None, "LIST", "The samples: a list file, a folder or a data.yaml."
    )
    eval_dataset: Path | None = _option(
        None, "LIST", "Samples used only for the report. Default: val, or the held-out samples."
    )
    holdout: int | None = _option(
        None, "N", "Samples kept for the report. Default: an eighth of 40 or more, up to 64.", ge=0
    )
    max_samples: int | None = _option(
        None, "N", "The most samples to take. Default: 256 of a data.yaml, all of a list.", gt=0
    )
    max_eval_samples: int | None = _option(
        None, "N", "The most to take for the report. Default: 1000 of val, all of a list.", gt=0
    )
    skip_bad_samples: bool = _option(False, "", "Skip bad samples, and list them in the report.")
    pipeline: str | Callable[[Any, Any], Any] | None = _option(
        None, "MODULE:FUNCTION", "Your program. Give each of its models as --model NAME=FILE."
    )
    out: Path = _option(Path("quantkit-out"), "DIR", "The run folder: new, empty, or a past run.")
    input_shape: Shapes = _option(
        {}, "[NAME=]1,3,H,W", "The shape to calibrate at; repeat it for each input."
    )
    static_shapes: bool = _option(False, "", "Pin dynamic axes to --input-shape in the result.")
    outputs: Names = _option((), "A,B,C", "Cut the model at these tensors.")
    target: str = _option("uint8", "NAME|FILE", "The chip to quantize for; see `quantkit targets`.")
    opset: int | None = _option(
        None, "N", "The opset to write. Default: the model's, within the target's limits.", ge=11
    )
    observer: Annotated[str, Word, one_of(OBSERVER_NAMES)] = _option(
        "auto", "NAME", f"How ranges are chosen: {either(OBSERVER_NAMES)}."
    )
    effort: Annotated[Effort, Word] = _option(
        "balanced",
        "LEVEL",
        "fast: ranges only. balanced: also equalization and layer reconstruction. "
        "max: also more samples and a wider search.",
    )
    skip_steps: Annotated[tuple[Annotated[str, Word, one_of(SKIPPABLE_STEPS)], ...], Commas] = (
        _option((), "A,B", f"Steps to leave out: {either(SKIPPABLE_STEPS)}.")
    )
    max_overhead: FiniteFloat = _option(
        25,
        "PERCENT",
        "The estimated time on the chip, or size, that rewrites may add; 0 keeps the structure.",
        ge=0,
    )
    keep_float: Patterns = _option(
        (), "PATTERN", "Nodes or tensors to leave in float, with * and ?; may be repeated."
    )
    mixed_precision: Annotated[Literal["float", "int8", "int16"] | None, Word] = _option(
        None, "float|int8|int16", "Promote the cheapest tensors that meet the limits."
    )
    # The tensors that the mixed-precision search promoted. If this is set, the search is skipped.
    promoted: tuple[str, ...] | None = None
    feedback: Pairs = _option(
        {}, "INPUT=OUTPUT", "An output that feeds an input at the next time step; may be repeated."
    )
    task: str | Callable[[Any, Any], float] | None = _option(
        None, "NAME", f"{either([*BUILT_IN_TASKS, 'module:function'])}."
    )
    metric: str | Callable[[Any, Any], float] | None = _option(
        None, "MODULE:FUNCTION", "Your metric of all answers and labels at once, such as F1."
    )
    lower_is_better: bool = _option(False, "", "Your own function measures an error.")
    labels: Path | None = _option(
        None, "PATH", "The task's ground truth. Default: the dataset's, or float's predictions."
    )
    no_labels: bool = _option(False, "", "Compare with the float model, even if there are labels.")
    names: Path | None = _option(
        None, "FILE", "The class names or CTC characters, one on each line, or a data.yaml."
    )
    anchors: Numbers = _option(
        (), "W,H,...", "Anchors of raw YOLOv5 heads, finest grid first. Default: the model's."
    )
    output_range: Numbers = _option(
        (), "BLACK,WHITE", "The range of a restored image. Default: found from the first sample."
    )
    max_memory: ByteSize = _option(4 * 2**30, "SIZE", "The memory budget. Default: 4GiB.", ge=10**6)
    threads: int | None = _option(None, "N", "The most cores to use. Default: all.", gt=0)
    provider: str = _option(
        "cpu",
        "NAME",
        "The onnxruntime provider that runs the float model. cuda also fits the layers.",
    )
    scheduler: str | None = _option(
        None, "ADDRESS", "A Dask scheduler whose workers hold the samples and fit the layers."
    )
    statistics: Annotated[tuple[Path, ...], OneOrMore] = _option(
        (), "FILE...", "Files from `quantkit observe`. They replace a pass over their samples."
    )
    no_cache: bool = _option(False, "", "Neither use nor store the results of other runs.")
    cache_size: ByteSize = _option(2 * 2**30, "SIZE", "The cache's limit on disk. Default: 2GiB.")
    no_report: bool = _option(False, "", "Write the model and its encodings only.")
    inputs: dict[str, Preprocessing] = {}
    tensors: dict[str, TensorOptions] = {}
    models: dict[str, dict[str, Any]] = {}  # of a pipeline: each one's file and own options

    @field_validator("models")
    @classmethod
    def _as_options(cls, tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        folders = {name.lower() for name in tables}  # Each name is that of a folder.
        if len(folders) < len(tables) or not all(map(MODEL_NAME.fullmatch, tables)):
            raise QuantkitError(
                f"the models cannot be named {listed(tables)}. Give different names of letters, "
                "digits, - and _."
            )
        options = {}
        for name, table in tables.items():
            with located(f"[models.{name}]"):
                options[name] = Recipe(**table).given()
        return options

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise QuantkitError(_explain(error)) from None

    def preprocessing(self, name: str) -> Preprocessing:
        """Return the preprocessing of one input. Its own options override the general ones."""
        general = {k: v for k, v in self.given().items() if k in Preprocessing.model_fields}
        return Preprocessing(**general | self.inputs.get(name, Preprocessing()).given())

    def with_input_options(self, name: str, options: Mapping[str, object]) -> "Recipe":
        """Return a copy in which one input has these options of its own."""
        own = self.inputs.get(name, Preprocessing()).model_copy(update=options)
        return self.model_copy(update={"inputs": self.inputs | {name: own}})


# The options that control how samples are read and fed to a model.
FEEDING_OPTIONS = (
    *Preprocessing.model_fields,
    "inputs",
    "input_shape",
    "feedback",
    "max_samples",
    "max_memory",
    "threads",
    "provider",
    "scheduler",
)


def _explain(error: ValidationError) -> str:
    """Convert pydantic's first error into a message that names the option."""
    problem = error.errors()[0]
    path = [part for part in problem["loc"] if isinstance(part, str) and part]
    key = ".".join(path if path[0] in ("inputs", "tensors") else [hyphenated(path[0])])
    if path[0] == "audio":
        key = ".".join(map(hyphenated, path))
    if problem["type"] == "extra_forbidden":
        tables: dict[str, type[BaseModel]] = {"inputs": Preprocessing, "tensors": TensorOptions}
        is_audio = path[-2:-1] == ["audio"] and path[:-2] != ["inputs"]
        table_type = Audio if is_audio else tables.get(path[0], Recipe)
        known = [hyphenated(name) for name in table_type.model_fields]
        hint = suggestion(path[-1], known) or f" The options are: {', '.join(known)}."
        return f"unknown option {key!r}.{hint}"
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"option {key!r} cannot be {problem['input']!r:.200}: {cause}."
