"""The parts of TFLite's schema that the importer reads. LiteRT's copy is not on every computer."""

# In the order of their numbers. Nearly all later ones are StableHLO's.
OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM
    CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
    SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
    CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE
    SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW
    ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK
    REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR
    LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS
    WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG
    REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT
""".split()  # noqa: SIM905
TYPES = """
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
    resource variant uint32 uint16 int4 bfloat16
""".split()  # noqa: SIM905
SAME = 0  # the padding; any other is VALID

# The fields of each table, in their order. After a colon comes the type, as `struct` writes it; the
# default is a 32-bit integer. Lists and inner tables get their type where they are read.
TABLES = {
    "Model": "version operatorCodes subgraphs description buffers metadataBuffer metadata "
    "signatureDefs",
    "OperatorCode": "deprecatedBuiltinCode:b customCode version builtinCode",
    "SubGraph": "tensors inputs outputs operators name",
    "Tensor": "shape type:B buffer:I name quantization isVariable:? sparsity shapeSignature",
    "Buffer": "data offset:Q size:Q",
    "QuantizationParameters": "min max scale zeroPoint detailsType:B details quantizedDimension",
    "SparsityParameters": "traversalOrder blockMap dimMetadata",
    "DimensionMetadata": "format:b denseSize arraySegmentsType:B arraySegments arrayIndicesType:B "
    "arrayIndices",
    "Int32Vector": "values",
    "Operator": "opcodeIndex:I inputs outputs builtinOptionsType:B builtinOptions customOptions",
    "SignatureDef": "inputs outputs signatureKey deprecatedTag subgraphIndex:I",
    "TensorMap": "name tensorIndex:I",
}
SPARSE_INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "u1"}

# The fields of the options of each group of operators. The type `list` is a list of integers.
ACTIVATION = "fusedActivationFunction"
_WINDOW, _FUSED = "padding:b strideW strideH", f"{ACTIVATION}:b"
_OPTIONS = {
    "CONV_2D": f"{_WINDOW} {_FUSED} dilationWFactor dilationHFactor",
    "DEPTHWISE_CONV_2D": f"{_WINDOW} depthMultiplier {_FUSED} dilationWFactor dilationHFactor",
    "CONV_3D": f"padding:b strideD strideW strideH {_FUSED} dilationDFactor dilationWFactor "
    "dilationHFactor",
    "TRANSPOSE_CONV": f"{_WINDOW} {_FUSED}",
    "AVERAGE_POOL_2D MAX_POOL_2D": f"{_WINDOW} filterWidth filterHeight {_FUSED}",
    "FULLY_CONNECTED": f"{_FUSED} weightsFormat:b keepNumDims:?",
    "BATCH_MATMUL": "adjX:? adjY:?",
    "ADD SUB MUL DIV L2_NORMALIZATION": _FUSED,
    "LEAKY_RELU": "alpha:f",
    "GELU": "approximate:?",
    "SOFTMAX": "beta:f",
    "LOCAL_RESPONSE_NORMALIZATION": "radius bias:f alpha:f beta:f",
    "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD": "keepDims:?",
    "CUMSUM": "exclusive:? reverse:?",
    "CONCATENATION": f"axis {_FUSED}",
    "PACK": "valuesCount axis",
    "UNPACK": "num axis",
    "RESHAPE": "newShape:list",
    "SQUEEZE": "squeezeDims:list",
    "GATHER": "axis batchDims",
    "STRIDED_SLICE": "beginMask endMask ellipsisMask newAxisMask shrinkAxisMask offset:?",
    "MIRROR_PAD": "mode:b",
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": "blockSize",
    "RESIZE_BILINEAR": "newHeight newWidth alignCorners:? halfPixelCenters:?",
    "RESIZE_NEAREST_NEIGHBOR": "alignCorners:? halfPixelCenters:?",
}
OPTIONS = {code: fields for codes, fields in _OPTIONS.items() for code in codes.split()}
