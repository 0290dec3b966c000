"""Run an export's example.py with one set of kernels: example_worker.py DUMPS EXPORT KERNELS."""

import importlib
import sys
from functools import partial

_, dumps, export, kernels = sys.argv
sys.path.insert(0, export)
example = importlib.import_module("example")
if kernels == "fp16":
    example.USE_FP16 = True
elif kernels == "built-in":
    from ai_edge_litert.interpreter import OpResolverType

    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    example.Interpreter = partial(example.Interpreter, experimental_op_resolver_type=resolver)
example.main()
