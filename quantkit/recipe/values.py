"""Parse option values in the forms that people type: `1,3,640,640`, `4GiB`, `Center_Crop`."""

import re
from collections.abc import Collection, Iterable, Mapping
from os import PathLike
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, FiniteFloat, PositiveInt

from quantkit.errors import QuantkitError
from quantkit.formatting import either, hyphenated

POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
NEXT_KEY = re.compile(r"[,;\s]+(?=[\w-]+\s*=)")  # A value may be a list with commas.


def spelling(value: Any) -> Any:
    """Normalize a word to lower case, with hyphens instead of underscores."""
    return hyphenated(value.strip().lower()) if isinstance(value, str) else value


def one_of(choices: Collection[str]) -> AfterValidator:
    """Return a validator that accepts only these choices."""

    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"it should be {either(map(repr, choices))}")
        return value

    return AfterValidator(check)


def check_no_booleans(settings: Mapping[str, Any], model: type[BaseModel]) -> None:
    """Refuse true and false for options that are not switches. Pydantic reads them as 1 and 0."""
    for key, value in settings.items():
        field = model.model_fields.get(key)
        if field and field.annotation is not bool and _holds_boolean({key: value}):
            raise QuantkitError(
                f"option {hyphenated(key)!r} cannot be true or false. Give it a value."
            )


def keywords(value: Mapping[Any, Any] | Iterable[Any]) -> dict[str, Any]:
    """Parse a table, or texts such as `mel-bands=40,log=ln`. The keys become Python's names."""
    if not isinstance(value, Mapping):
        texts = map(str, _one_or_more(value))
        value = _pairs([item for text in texts for item in re.split(NEXT_KEY, text.strip(", "))])
    return {spelling(str(key)).replace("-", "_"): each for key, each in value.items()}


def _holds_boolean(value: Any) -> bool:
    if isinstance(value, dict):  # The table `audio` has switches, and checks itself.
        value = [each for key, each in value.items() if key != "audio"]
    return any(map(_holds_boolean, value)) if isinstance(value, list) else isinstance(value, bool)


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return re.split(r"\s*[,;]\s*|\s+", value.strip("[]() "))
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, int | float) else value


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str | PathLike) else value


def _shapes(value: Any) -> Any:
    """Parse one shape, or several `name=shape` items. A shape without a name gets the key ""."""
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        pairs = (text.rpartition("=") for text in value)
        value = {name.strip(): sizes for name, _, sizes in pairs}
    if not isinstance(value, Mapping):
        value = {"": value}
    return {
        name: _items(sizes.lower().replace("x", ",") if isinstance(sizes, str) else sizes)
        for name, sizes in value.items()
    }


def _per_output(value: Any) -> Any:
    """Parse `name=number` items. A number without a name is for all outputs, and has the key ""."""
    if isinstance(value, Mapping):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    pairs = (str(item).rpartition("=") for item in items)
    return {name: number for name, _, number in pairs}


def _pairs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    items = _one_or_more(value)
    if not isinstance(items, Iterable):
        raise ValueError("give pairs such as INPUT=OUTPUT")
    pairs = (str(text).partition("=") for text in items)
    return {left.strip(): right.strip() for left, _, right in pairs}


def _size(value: Any) -> Any:
    """Parse a size in bytes. kB, MB and GB are powers of 1000; KiB, MiB and GiB those of 1024."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?)\s*([kmgt]?)(i?)b?", value.strip().lower())
    if not match:
        raise ValueError("give a size such as 512MiB or 4GiB")
    number, prefix, is_binary = match.groups()
    return round(float(number) * (1024 if is_binary else 1000) ** POWERS[prefix])


Word = BeforeValidator(spelling)
Numbers = Annotated[tuple[FiniteFloat, ...], BeforeValidator(_items)]
Commas = BeforeValidator(_names)
Names = Annotated[tuple[str, ...], Commas]
OneOrMore = BeforeValidator(_one_or_more)
Patterns = Annotated[tuple[str, ...], OneOrMore]
Shapes = Annotated[dict[str, tuple[PositiveInt, ...]], BeforeValidator(_shapes)]
PerOutput = Annotated[dict[str, FiniteFloat], BeforeValidator(_per_output)]
Pairs = Annotated[dict[str, str], BeforeValidator(_pairs)]
ByteSize = Annotated[PositiveInt, BeforeValidator(_size)]
