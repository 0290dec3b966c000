"""Read what users can rely on from the quantkit at hand, through its public API alone.

make_fixtures.py stores the result at a release, and the tests read it again from today's code.
"""

import inspect
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

from nets import command
from pydantic import BaseModel

import quantkit

# The keys of these tables are the model's names, not ours.
BY_NAME = ("tensors", "float_tensors", "operators")
# pydantic's own, and Target.grid, which returns a private type.
NOT_OURS = {*dir(BaseModel), "grid"}


def read_json(path):
    return json.loads(Path(path).read_bytes())


def printed(*arguments):
    done = command(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def export(run, format, **options):
    """Without the RKNN toolkit, which is slow, and adds files. Some runs have an assumed mean."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ):
        os.environ.update(HOME=home, USERPROFILE=home, QUANTKIT_RKNN_PYTHON="")
        return quantkit.export(run, format, allow_unfit=True, **options)


def plain(value):
    """As JSON would hold it."""
    if isinstance(value, BaseModel):
        return {name: plain(item) for name, item in value}
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return Path(os.path.relpath(value)).as_posix() if isinstance(value, Path) else value


def settings(recipe):
    """Paths are relative to the current folder, wherever the recipe lay."""
    found = plain(recipe)
    if recipe.target.endswith(".toml"):
        found["target"] = plain(Path(recipe.target))
    return found


def commands():
    """From the help, since the parser is private."""
    top = printed("--help")
    names = re.findall(r"^  (\w+)", top.partition("Commands:")[2], re.MULTILINE)
    pages = {"quantkit": top} | {name: printed(name, "--help") for name in names}
    return {name: _usage(page) for name, page in pages.items()}


def _usage(page):
    flags = {}
    for spellings, value in re.findall(r"^  ((?:-\w, )?--[\w-]+)( \S)?", page, re.MULTILINE):
        flags |= dict.fromkeys(spellings.split(", "), "value" if value else "switch")
    words = page.partition("\n\n")[0].partition("[OPTIONS]")[2].split()
    if not words and "--statistics FILE..." in page:  # Its further files are arguments.
        words = ["[FILE]..."]
    return {"flags": flags, "arguments": ["optional" if "[" in w else "required" for w in words]}


def parameters(function):
    found = {}
    for position, item in enumerate(inspect.signature(function).parameters.values()):
        own = {"kind": item.kind.name}
        if item.kind is item.POSITIONAL_OR_KEYWORD:
            own["position"] = position
        if item.default is not item.empty:
            own["default"] = plain(item.default)
        # A caller never names **options.
        found["**" if item.kind is item.VAR_KEYWORD else item.name] = own
    return found


def functions():
    public = {name: getattr(quantkit, name) for name in quantkit.__all__}
    return {name: parameters(item) for name, item in public.items() if inspect.isfunction(item)}


def recipe_defaults():
    tables = quantkit.Recipe(inputs={"x": {}}, tensors={"x": {}})
    return {
        "Recipe": plain(quantkit.Recipe()),
        "inputs": plain(tables.inputs["x"]),
        "tensors": plain(tables.tensors["x"]),
    }


def key_paths(value, path=""):
    """Such as `layers[].histogram.low`."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    paths = set()
    for key, item in value.items():
        own = f"{path}.{'*' if path in BY_NAME else key}".lstrip(".")
        paths |= {own, *key_paths(item, own)}
    return paths


def calibrate_again(name):
    """The stored run's recipe, into new/. The current folder is a copy of a release's."""
    recipe = f"runs/{name}/recipe.toml"
    return quantkit.calibrate(recipe=recipe, out=f"new/{name}")


def _searched():
    """A limit that is given directly starts the search anew, where `promoted` would skip it."""
    limit = quantkit.load("runs/mixed").recipe.min_sqnr
    return quantkit.calibrate(recipe="runs/mixed/recipe.toml", min_sqnr=limit, out="new/searched")


def _checked_export():
    """This target's export is checked in onnxruntime, so it has checks on any machine."""
    options = {"target": "rv1126", "effort": "fast", "no_report": True, "out": "new/rv1126"}
    return export(quantkit.calibrate(recipe="runs/rk3588/recipe.toml", **options), "rknn")


# Here the scores collapse, and the decoding stays in float, so no list of the results is empty.
COMPARED = ("detector.onnx", "collapsed.onnx")
INSPECTED = ("detector.onnx", "chip.toml")


def json_keys():
    """Of new runs, each of which fills other parts of a report."""
    runs = [calibrate_again(name) for name in ("custom", "default", "rk3588", "streaming")]
    folders = [run.folder for run in (*runs, _searched())]
    _checked_export()
    feeding = ("--dataset", "dataset.txt", "--mean", 0, "--std", 255)
    documents = {
        "report.json": [read_json(folder / "report.json") for folder in folders],
        "encodings.json": [read_json(folder / "encodings.json") for folder in folders],
        "export.json": [read_json("new/rv1126/rknn/export.json")],
    }
    for words in (
        ("inspect", INSPECTED[0], "--target", INSPECTED[1]),
        ("compare", *COMPARED, *feeding),
        ("gate", "runs/default"),
        ("targets",),
    ):
        documents[f"{words[0]} --json"] = [json.loads(printed(*words, "--json"))]
    return {name: sorted(set().union(*map(key_paths, own))) for name, own in documents.items()}


def attributes():
    """By path, as the types' names are private. A method comes with its parameters."""
    results = {
        "run": [quantkit.load(folder) for folder in sorted(Path("runs").iterdir())],
        "inspect()": quantkit.inspect(INSPECTED[0], target=INSPECTED[1]),
        "compare()": quantkit.compare(*COMPARED, "dataset.txt", mean=0, std=255),
        "gate()": quantkit.gate("runs/default"),
        "export()": _checked_export(),
    }
    found = {}
    for path, result in results.items():
        for each in result if isinstance(result, list) else [result]:
            _walk(each, path, found)
    return dict(sorted(found.items()))


def _walk(value, path, found):
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            _walk(item, f"{path}[]", found)
    elif isinstance(value, str | quantkit.Recipe):
        return
    elif type(value).__module__.startswith("quantkit"):
        for name in (name for name in dir(value) if name[0] != "_" and name not in NOT_OURS):
            item = getattr(value, name)
            found[f"{path}.{name}"] = parameters(item) if callable(item) else "value"
            if name not in ("parts", "worst"):  # These lead back to the record itself.
                _walk(item, f"{path}.{name}", found)
