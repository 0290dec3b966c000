"""Run each vendor's package in its own process: their dependencies conflict, and some crash."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from quantkit.arrays import Feed
from quantkit.errors import QuantkitError
from quantkit.files.paths import in_home
from quantkit.run.export_file import DevicePort, to_model

LOG_LINES = 12


class ToolchainError(QuantkitError):
    """A vendor's program failed. The message has the end of its log, and `log` has all of it."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class FailedBuildError(QuantkitError):
    """A vendor's build failed, and the export's folder holds its script and its log."""


@dataclass(frozen=True)
class Toolchain:
    """A vendor's Python package, and how to find, install and run it."""

    name: str  # also the `make` goal that sets it up
    module: str
    scripts: Path  # the folder of the scripts that run in the vendor's Python
    install: str  # how to install it without the Makefile

    @property
    def variable(self) -> str:
        """The environment variable that can name the toolchain's Python."""
        return f"QUANTKIT_{self.name.upper().replace('-', '_')}_PYTHON"

    @property
    def how_to_install(self) -> str:
        return (
            f"Run `make {self.name}` in quantkit's repository, or {self.install}. "
            f"{self.variable} may name the Python of an environment that has it."
        )

    def python(self, given: Path | None = None) -> Path | None:
        """Return the Python that has the package, or None.

        The order of preference is `given`, the environment variable, the environment that `make`
        set up, and the current Python.
        """
        if named := given or os.environ.get(self.variable):
            executable = shutil.which(named)
            if not executable:
                raise QuantkitError(
                    f"{named}: no such program. Give the Python that has {self.module}."
                )
            return Path(executable).absolute()
        from_make = in_home(f"~/.cache/quantkit/{self.name}/bin/python")
        if from_make and from_make.is_file():
            return from_make
        return Path(sys.executable) if find_spec(self.module) else None

    def run(
        self, script: str | Path, folder: Path, *arguments: object, python: Path | None = None
    ) -> str:
        """Run one of the `scripts` with `folder` as the current folder, and return its log."""
        executable = self.python(python)
        if not executable:
            raise QuantkitError(f"this needs {self.module}. {self.how_to_install}")
        # -I stops the user's files and ours from shadowing the vendor's modules.
        # -u keeps the lines that C code prints whole, among those of Python.
        try:
            return run_program(
                [executable, "-Iu", self.scripts / script, *arguments], folder, self.module
            )
        except ToolchainError as error:
            if "ModuleNotFoundError" in str(error):
                raise ToolchainError(f"{error}\n{self.how_to_install}", error.log) from error
            raise


def save_feeds(folder: Path, feeds: Sequence[Feed]) -> Path:
    """Write the feeds for a vendor's script: one stack of samples for each input, in order."""
    file = folder / "inputs.npz"
    stacks = [np.stack([feed[name] for feed in feeds]) for name in feeds[0]]
    np.savez(file, *stacks)
    return file


def load_outputs(folder: Path, ports: Sequence[DevicePort]) -> list[Feed]:
    """Read a vendor script's outputs.npz, with one stack for each port, as the model's tensors."""
    with np.load(folder / "outputs.npz") as stored:
        stacks = list(stored.values())
    if [stack[0].size for stack in stacks] != [math.prod(port.shape) for port in ports]:
        raise QuantkitError("the converted model's outputs differ in size from the run's.")
    return [to_model(ports, arrays) for arrays in zip(*stacks, strict=True)]


def run_program(
    command: Sequence[object], folder: Path, title: str, variables: Mapping[str, str] | None = None
) -> str:
    """Run a program and return its log. On failure, raise an error with the end of the log."""
    process = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env={**os.environ, **(variables or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    log = re.sub(r"\x1b\[[0-9;]*m", "", process.stdout)
    if process.returncode:
        tail = "\n".join(f"  {line[:300]}" for line in log.strip().splitlines()[-LOG_LINES:])
        raise ToolchainError(
            f"{title} failed, with status {process.returncode}. Its log ends:\n{tail}", log
        )
    return log
