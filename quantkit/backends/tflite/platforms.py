"""What runs a .tflite file: a runtime, perhaps beside an NPU, and the operators that it lacks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.backends.tflite.tensors import KERNELS

# What TFLite Micro has no kernel for, of all that the writer uses. The keys are the result's type.
_NO_INDICES = (
    *("ABS", "CUMSUM", "DEPTH_TO_SPACE", "FLOOR_MOD", "GATHER", "MEAN", "MIRROR_PAD", "REDUCE_MAX"),
    *("REDUCE_MIN", "RESIZE_NEAREST_NEIGHBOR", "SELECT_V2", "SPACE_TO_DEPTH", "SUM", "TRANSPOSE"),
)
_TYPES_NOT_IN_MICRO = {
    "int16": ("GATHER", "MIRROR_PAD", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR"),
    "int32": _NO_INDICES,
    "bool": (*_NO_INDICES, "PAD", "PADV2"),
}
_NOT_IN_MICRO = ("GELU", "POW", "REDUCE_PROD", "SIGN", "TILE", "TOPK_V2")
MOST_AXES_IN_MICRO = 6

WIDE_ARG_MAX = "ARG_MAX of more than 8 bits"  # Vela refuses the whole file.
_NOT_FOR_VELA = ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", WIDE_ARG_MAX)
MOST_ETHOS_U_STRIDE = 3
_ETHOS_U_SIZES = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_ETHOS_U = [f"ethos-{core}-{size}" for core, sizes in _ETHOS_U_SIZES.items() for size in sizes]

# RKNN Toolkit 1.7.5 lists these, of all that the writer uses.
_IN_RKNN_TOOLKIT_1 = """
    ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTH_TO_SPACE DEPTHWISE_CONV_2D
    DEQUANTIZE DIV FLOOR FLOOR_DIV FULLY_CONNECTED GATHER GREATER GREATER_EQUAL LEAKY_RELU LESS
    LESS_EQUAL LOG_SOFTMAX LOGISTIC MAX_POOL_2D MIRROR_PAD MUL NEG NOT_EQUAL PAD POW PRELU
    REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SOFTMAX
    SPACE_TO_DEPTH SQRT STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE"""
# Its reader is older than these forms, and than the bias of TRANSPOSE_CONV. It may ignore them.
GROUPS, HALF_PIXELS = "CONV_2D with groups", "Resize at half pixels"
UNEQUAL_DILATIONS = "convolution with two different dilations above 1"  # The NPU lacks it.
# VeriSilicon's converter for this NPU drops it, and relies on the result's range to clamp.
FUSED_CLAMP = "fused activation"
_NOT_IN_RKNN_TOOLKIT_1 = (
    *(code for code in KERNELS if code not in _IN_RKNN_TOOLKIT_1.split()),
    *(GROUPS, HALF_PIXELS, UNEQUAL_DILATIONS, FUSED_CLAMP),
)
# The two cores of Rockchip's driver, as VeriSilicon's simulator names them. The RK1808 reports the
# first id. That the second is the RV1126's is an inference.
RK1808_CORE, RV1126_CORE = "VIPNANOQ_PID0X82", "VIP8000NANOSI_PID0XB5"

# NPUs that take the file for LiteRT, and the integer operators that they are known to lack.
DELEGATES = {
    "Coral's Edge TPU": ("GELU", "HARD_SWISH", "LEAKY_RELU"),
    "VeriSilicon's VX delegate, as on the i.MX 8M Plus,": ("PADV2", "TILE"),
}


@dataclass(frozen=True)
class Platform:
    """The writer uses other operators in place of those that its platform lacks, where it can."""

    missing: tuple[str, ...] = ()  # the operators that it lacks for every type
    has_micro: bool = False  # Its CPU runs TFLite Micro, and not LiteRT.
    ethos_u: str = ""  # Vela's name of the NPU
    verisilicon: str = ""  # the core that stands for its NPU, if the file is in uint8

    def lacks(self, code: str, dtype: np.dtype[Any]) -> bool:
        """Whether it cannot run this operator with a result of this type."""
        if code in self.missing:
            return True
        # An Ethos-U takes the quantized operators, except a lookup. The export checks that it did.
        is_on_npu = self.ethos_u and dtype.name in ("uint8", "int8", "int16") and code != "GATHER"
        return self.has_micro and not is_on_npu and micro_lacks(code, dtype)


def micro_lacks(code: str, dtype: np.dtype[Any]) -> bool:
    if dtype == np.uint8:
        return code != "RESHAPE"
    return code in _NOT_IN_MICRO or code in _TYPES_NOT_IN_MICRO.get(dtype.name, ())


# By the `platform` of a target.
PLATFORMS = {
    "": Platform(verisilicon=RV1126_CORE),
    **{
        chip: Platform(_NOT_IN_RKNN_TOOLKIT_1, verisilicon=core)
        for chips, core in {"rv1126 rv1109": RV1126_CORE, "rk1808 rk3399pro": RK1808_CORE}.items()
        for chip in chips.split()
    },
    "tflite-micro": Platform(has_micro=True),
    **{npu: Platform(_NOT_FOR_VELA, has_micro=True, ethos_u=npu) for npu in _ETHOS_U},
    # A U55 works only beside a Cortex-M.
    **{
        f"{npu}-linux": Platform(_NOT_FOR_VELA, ethos_u=npu) for npu in _ETHOS_U if "u55" not in npu
    },
}
