/* ---- Reading a buffer ----
 * A level is an integer that rises with the value, so scores are compared before they are
 * dequantized. The level of a float is made of its bits. */
#ifdef QUANTKIT_READS_FLOATS

/* NaN is the lowest. */
static int32_t level_of_bits(uint32_t bits, uint32_t sign, int32_t infinity) {
    int32_t size = (int32_t)(bits & (sign - 1));
    return size > infinity ? -infinity : bits & sign ? -size : size;
}
#endif
#ifdef QUANTKIT_READS_WIDE_FLOATS

#define FLOAT_INFINITY 0x7F800000

typedef union {
    float value;
    uint32_t bits;
} float_bits;

static int32_t level_of_float(float value) {
    float_bits number = {.value = value};
    return level_of_bits(number.bits, 0x80000000u, FLOAT_INFINITY);
}

static float float_of_level(int32_t level) {
    float_bits size = {.bits = (uint32_t)(level < 0 ? -level : level)};
    return level < 0 ? -size.value : size.value;
}
#endif
#ifdef QUANTKIT_READS_FLOAT16

#define HALF_INFINITY 0x7C00

static float half_of_level(int32_t level) {
    int32_t bits = level < 0 ? -level : level, exponent = bits >> 10, fraction = bits & 0x3FF;
    float size = ldexpf((float)(exponent ? 0x400 + fraction : 2 * fraction), (int)exponent - 25);
    if (bits >= HALF_INFINITY) size = INFINITY;
    return level < 0 ? -size : size;
}
#endif

static int32_t level_at(const buffer_form *form, const void *buffer, int32_t at) {
    switch (form->type) {
#ifdef QUANTKIT_READS_BOOL
    case TYPE_BOOL: return ((const uint8_t *)buffer)[at];
#endif
#ifdef QUANTKIT_READS_INT8
    case TYPE_INT8: return ((const int8_t *)buffer)[at];
#endif
#ifdef QUANTKIT_READS_UINT8
    case TYPE_UINT8: return ((const uint8_t *)buffer)[at];
#endif
#ifdef QUANTKIT_READS_INT16
    case TYPE_INT16: return ((const int16_t *)buffer)[at];
#endif
#ifdef QUANTKIT_READS_UINT16
    case TYPE_UINT16: return ((const uint16_t *)buffer)[at];
#endif
#ifdef QUANTKIT_READS_INT32
    case TYPE_INT32: return ((const int32_t *)buffer)[at];
#endif
#ifdef QUANTKIT_READS_UINT32
    case TYPE_UINT32: return level_of_float((float)((const uint32_t *)buffer)[at]);
#endif
#ifdef QUANTKIT_READS_INT64
    case TYPE_INT64: return level_of_float((float)((const int64_t *)buffer)[at]);
#endif
#ifdef QUANTKIT_READS_UINT64
    case TYPE_UINT64: return level_of_float((float)((const uint64_t *)buffer)[at]);
#endif
#ifdef QUANTKIT_READS_FLOAT16
    case TYPE_FLOAT16: return level_of_bits(((const uint16_t *)buffer)[at], 0x8000, HALF_INFINITY);
#endif
#ifdef QUANTKIT_READS_FLOAT32
    case TYPE_FLOAT32: return level_of_float(((const float *)buffer)[at]);
#endif
#ifdef QUANTKIT_READS_FLOAT64
    case TYPE_FLOAT64: return level_of_float((float)((const double *)buffer)[at]);
#endif
    default: return 0;
    }
}

static inline float value_of(const buffer_form *form, int32_t level) {
#ifdef QUANTKIT_READS_FLOAT16
    if (form->type == TYPE_FLOAT16) return half_of_level(level);
#endif
#ifdef QUANTKIT_READS_WIDE_FLOATS
    if (form->type > TYPE_INT32) return float_of_level(level);
#endif
    return ((float)level - (float)form->zero_point) * form->scale;
}
