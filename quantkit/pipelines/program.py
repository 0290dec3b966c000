"""Run the user's program on sessions that stand for onnxruntime's."""

import copy
import sys
import sysconfig
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.data.array_files import as_array, is_tensor
from quantkit.data.inputs import load_function
from quantkit.errors import QuantkitError, located, suggestion
from quantkit.files.paths import module_file
from quantkit.formatting import progress
from quantkit.graph.session import Session
from quantkit.pipelines.cases import Case

# It gets the model's name, and the inputs and outputs of one call.
Listener = Callable[[str, Feed, Feed], None]


@dataclass(eq=False)
class ModelSession:
    """What the program gets for one model. It may keep that, so only what is behind it changes."""

    name: str
    declared: Session  # of the float model, whose inputs and outputs the program knows
    session: Session
    listener: Listener | None = None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        with located(f"model {self.name!r}"):
            if missing := [name for name in self.declared.inputs if name not in input_feed]:
                raise QuantkitError(f"has no value for its input {missing[0]!r}.")
            if extra := [name for name in input_feed if name not in self.declared.inputs]:
                raise QuantkitError(
                    f"has no input {extra[0]!r}, only {self.declared.inputs}. An input with a "
                    "default value counts as a constant."
                )
            names = output_names or self.declared.outputs
            if unknown := [name for name in names if name not in self.declared.outputs]:
                raise QuantkitError(f"has no output {unknown[0]!r}, only {self.declared.outputs}.")
            feed = {name: input_feed[name] for name in self.declared.inputs}
            outputs = self.session.run(feed)
        if self.listener:
            self.listener(self.name, {name: as_array(x) for name, x in feed.items()}, outputs)
        return [outputs[name] for name in names]

    def __getattr__(self, name: str) -> Any:
        """`get_inputs`, `get_outputs`, `get_modelmeta` and the like."""
        if not name.startswith("get_"):
            raise AttributeError(f"a model has only run and the get_ methods, and no {name!r}")
        return getattr(self.declared.in_onnxruntime, name)


class _Models(dict[str, ModelSession]):
    def __missing__(self, name: str) -> ModelSession:
        hint = suggestion(str(name), self) or f" Give it with --model {name}=FILE."
        raise QuantkitError(f"there is no model {name!r}.{hint}")


@dataclass(frozen=True)
class Program:
    """The user's function, with its models. It runs on one thread, one sample at a time."""

    function: Callable[[Mapping[str, ModelSession], Any], Any]
    models: Mapping[str, ModelSession]

    @classmethod
    def of(cls, function: str | Callable[..., Any], floats: Mapping[str, Session]) -> "Program":
        if isinstance(function, str):  # As for a script, the modules beside it can be imported.
            folder = str(module_file(function.rpartition(":")[0]).resolve().parent)
            sys.path += [] if folder in sys.path else [folder]
        models = {name: ModelSession(name, session, session) for name, session in floats.items()}
        return cls(load_function(function), models)

    def answers(self, cases: Sequence[Case], quantized: Mapping[str, Session]) -> list[Any]:
        """Run it with these quantized models, and the other ones in float."""
        steps = progress(cases, "Running the program", len(cases), "sample")
        return [self.answer(case, quantized) for case in steps]

    def answer(
        self, case: Case, quantized: Mapping[str, Session], listener: Listener | None = None
    ) -> Any:
        for name, model in self.models.items():
            model.session, model.listener = quantized.get(name, model.declared), listener
        try:
            answer = self.function(_Models(self.models), _copied(case.value))
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            cause = (
                error if isinstance(error, QuantkitError) else f"{type(error).__name__}: {error}"
            )
            setting = f" with {' and '.join(quantized)} quantized" if quantized else ""
            raise QuantkitError(
                f"{case.sample.name}: the program failed{setting}, at {_place(error)}: {cause}"
            ) from error
        finally:
            for model in self.models.values():  # This frees the quantized ones.
                model.session = model.declared
        if answer is None:
            raise QuantkitError(
                f"{case.sample.name}: the program returned None. Return its answer."
            )
        if isinstance(answer, Iterator | Awaitable):
            raise QuantkitError(
                f"{case.sample.name}: the program returned a {type(answer).__name__}. Return the "
                "finished answer, such as a list."
            )
        return _copied(answer)


def _copied(value: Any) -> Any:
    """The program may change a sample in place, or fill the same list with each answer."""
    if isinstance(value, np.ndarray | list | tuple | dict) or is_tensor(value):
        with suppress(Exception):  # It may hold an object that cannot be copied.
            return copy.deepcopy(value)
    return value


def _place(error: BaseException) -> str:
    """Return the innermost line of the user's own code."""
    libraries = [str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib"))]
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not any(map(Path(each.filename).is_relative_to, libraries))]
    return f"{own[-1].filename}:{own[-1].lineno}, in {own[-1].name}" if own else "its call"
