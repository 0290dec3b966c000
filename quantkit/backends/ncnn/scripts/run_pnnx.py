"""Run the executable inside the pnnx package. Unlike its Python wrapper, it does not need torch."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

if (package := find_spec("pnnx")) is None or package.origin is None:
    raise ModuleNotFoundError("No module named 'pnnx'")
sys.exit(subprocess.call([str(Path(package.origin).with_name("pnnx")), *sys.argv[1:]]))
