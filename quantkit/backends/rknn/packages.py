"""The vendor's Python packages that this backend runs."""

from pathlib import Path

from quantkit.backends.toolchain import Toolchain

SCRIPTS = Path(__file__).with_name("scripts")
RKNN = Toolchain("rknn", "rknn", SCRIPTS, "install rknn-toolkit2 as docs/rknn.md says")
