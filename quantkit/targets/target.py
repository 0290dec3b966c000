"""What a target declares. The built-in ones are the .toml files beside this module."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from quantkit.errors import QuantkitError, suggestion
from quantkit.files import read_toml
from quantkit.operators import OPERATORS


class Target(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    name: str
    description: str = ""
    fused_activations: tuple[str, ...] = ()
    gates: tuple[str, ...] = ()
    rescaling: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()


def load_target(name: str) -> Target:
    built_in = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}
    path = Path(name) if name.lower().endswith(".toml") else built_in.get(name.lower())
    if path is None:
        raise QuantkitError(
            f"unknown target {name!r}. Give one of {', '.join(sorted(built_in))}, or a .toml file."
        )
    try:
        target = Target(**read_toml(path))
    except ValidationError as error:
        fault = error.errors()[0]
        raise QuantkitError(
            f"{path}: {fault['loc'][0]}: {fault['msg']}. Keys: {', '.join(Target.model_fields)}."
        ) from None
    for op in (*target.fused_activations, *target.gates, *target.rescaling, *target.unsupported):
        if op not in OPERATORS:
            raise QuantkitError(
                f"{path}: {op!r} is no operator that quantkit rounds."
                f"{suggestion(op, OPERATORS) or ' Remove it.'}"
            )
    return target
