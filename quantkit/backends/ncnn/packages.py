"""The vendor's Python packages that this backend runs."""

from pathlib import Path

from quantkit.backends.toolchain import Toolchain

SCRIPTS = Path(__file__).with_name("scripts")
NCNN = Toolchain("ncnn", "ncnn", SCRIPTS, "`pip install ncnn`")
PNNX = Toolchain("ncnn", "pnnx", SCRIPTS, "`pip install --no-deps pnnx`")
