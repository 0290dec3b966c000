"""Convert a Paddle model to ONNX. Usage: paddle_to_onnx.py PROGRAM PARAMETERS OUT.onnx"""

import sys
from pathlib import Path

import paddle2onnx

program, parameters, out = sys.argv[1:]
# Its default optimizer would install a package at run time.
paddle2onnx.export(program, parameters, out, opset_version=11, optimize_tool="None")
sys.exit(0 if Path(out).is_file() else "paddle2onnx wrote no model.")
