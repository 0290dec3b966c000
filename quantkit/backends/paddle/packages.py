"""The vendor's Python packages that this backend runs."""

from pathlib import Path

from quantkit.backends.toolchain import Toolchain

SCRIPTS = Path(__file__).with_name("scripts")
PADDLE = Toolchain("paddle", "paddle2onnx", SCRIPTS, "`pip install paddle2onnx paddlepaddle`")
PADDLE_LITE = Toolchain(
    "paddle-lite", "paddlelite", SCRIPTS, "install Paddle-Lite as docs/paddle.md says"
)
