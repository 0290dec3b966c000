"""Read the file of --names: one class name on each line, in the order of the classes."""

import re
from pathlib import Path

from quantkit.data.data_yaml import is_yaml, read_data_yaml
from quantkit.errors import QuantkitError
from quantkit.utils.text_files import read_lines

NUMBERED = re.compile(r"(\d+)\s*[\s,;:]\s*(.+)")


def read_class_names(path: Path, count: int) -> list[str]:
    """Return `count` names. The lines may be numbered, as `0: person` in a YAML file."""
    if is_yaml(path):
        if len(names := read_data_yaml(path).names) != count:
            raise QuantkitError(
                f"{path}: has {len(names)} `names`, but the model has {count} classes. "
                "Give the data.yaml of its training."
            )
        return list(names)
    lines = [text for _, text in read_lines(path)]
    numbered = [match for match in map(NUMBERED.fullmatch, lines) if match]
    numbers = [int(match[1]) for match in numbered]
    if sorted(numbers) in (list(range(count)), list(range(1, count + 1))):
        lines = [match[2] for match in sorted(numbered, key=lambda match: int(match[1]))]
    if len(lines) != count:
        raise QuantkitError(
            f"{path}: has {len(lines)} names, but the model has {count} classes. "
            "Give one name on each line, and start a title with #."
        )
    return [line.strip("\t,; \"'") for line in lines]
