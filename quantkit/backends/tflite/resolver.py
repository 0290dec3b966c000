"""op_resolver.h: TFLite Micro's resolver with a model's operators, so that no other is linked."""

from collections.abc import Iterable
from pathlib import Path

RESOLVER = "op_resolver.h"
# The other methods are the operator's words, each with a capital letter.
IRREGULAR = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "ETHOSU": "EthosU",
    "PADV2": "PadV2",
}
TEXT = """\
/* The operators of this model, for TFLite Micro. Written by quantkit.
 *
 *     static QuantkitOpResolver resolver;
 *     if (quantkit_add_operators(resolver) != kTfLiteOk) ...
 */
#ifndef QUANTKIT_OP_RESOLVER_H
#define QUANTKIT_OP_RESOLVER_H

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

typedef tflite::MicroMutableOpResolver<{count}> QuantkitOpResolver;

static inline TfLiteStatus quantkit_add_operators(QuantkitOpResolver &resolver) {{
{calls}    return kTfLiteOk;
}}

#endif
"""


def write_resolver(folder: Path, codes: Iterable[str]) -> str:
    """Write the file, and return a note on it."""
    used = sorted(set(codes))
    calls = "".join(f"    TF_LITE_ENSURE_STATUS(resolver.{method_of(code)}());\n" for code in used)
    (folder / RESOLVER).write_bytes(TEXT.format(count=len(used), calls=calls).encode())
    return f"{RESOLVER} adds these operators to the resolver: {', '.join(used)}."


def method_of(code: str) -> str:
    return "Add" + IRREGULAR.get(code, code.title().replace("_", ""))
