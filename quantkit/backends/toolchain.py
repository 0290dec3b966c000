"""Vendors' packages. Each runs in its own process: their needs conflict, and some crash."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from quantkit.errors import QuantkitError

LOG_LINES = 12


@dataclass(frozen=True)
class Toolchain:
    name: str  # also the `make` goal that sets it up
    module: str
    scripts: Path  # the folder of the scripts that run in the vendor's Python
    install: str  # the command, for whoever has no Makefile

    @property
    def variable(self) -> str:
        return f"QUANTKIT_{self.name.upper().replace('-', '_')}_PYTHON"

    @property
    def how_to_install(self) -> str:
        return (
            f"Run `make {self.name}` in quantkit's repository, or {self.install}. "
            f"{self.variable} may name the Python of an environment that has it."
        )

    def python(self, given: Path | None = None) -> Path | None:
        """The one given, or named by the variable, or set up by `make`, or else this one."""
        if named := given or os.environ.get(self.variable):
            if not (found := shutil.which(named)):
                raise QuantkitError(
                    f"{named}: no such program. Give the Python that has {self.module}."
                )
            return Path(found).absolute()
        if (made := Path.home() / ".cache/quantkit" / self.name / "bin/python").is_file():
            return made
        return Path(sys.executable) if find_spec(self.module) else None

    def run(
        self, script: str | Path, folder: Path, *arguments: object, python: Path | None = None
    ) -> str:
        """Run one of the `scripts` in the folder, and give its log."""
        if not (found := self.python(python)):
            raise QuantkitError(f"this needs {self.module}. {self.how_to_install}")
        # -I: no file of the user's or of ours may pass for one of the vendor's modules.
        try:
            return run_program(
                [found, "-I", self.scripts / script, *arguments], folder, self.module
            )
        except QuantkitError as error:
            if "ModuleNotFoundError" in str(error):
                raise QuantkitError(f"{error}\n{self.how_to_install}") from error
            raise


def run_program(command: list[object], folder: Path, title: str) -> str:
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    log = re.sub(r"\x1b\[[0-9;]*m", "", done.stdout)
    if done.returncode:
        tail = "\n".join(f"  {line[:300]}" for line in log.strip().splitlines()[-LOG_LINES:])
        raise QuantkitError(f"{title} failed, with status {done.returncode}. Its log ends:\n{tail}")
    return log
