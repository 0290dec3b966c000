/* ---- Writing values into an input ---- */
#ifdef QUANTKIT_WRITES_INTEGERS

/* Round half to even, as QuantizeLinear does. NaN becomes `low`. */
static float quantized(const buffer_form *form, float value, float low, float high) {
    float level = rintf(value / form->scale) + (float)form->zero_point;
    return level > high ? high : level > low ? level : low;
}
#endif
#ifdef QUANTKIT_WRITES_FLOAT16

static uint16_t half_bits(float value) {
    float size = fabsf(value);
    int sign = value < 0 ? 0x8000 : 0, exponent = -13; /* that of the smallest normal number */
    if (!(size < 65520.0f)) return (uint16_t)(sign | (isnan(value) ? 0x7E00 : 0x7C00));
    if (size >= 0x1p-14f) frexpf(size, &exponent);
    /* The leading 1 of the fraction carries into the exponent. */
    return (uint16_t)(sign | (((exponent + 13) << 10) + (int)rintf(ldexpf(size, 11 - exponent))));
}
#endif

static void write_value(const buffer_form *form, void *buffer, int32_t at, float value) {
    switch (form->type) {
#ifdef QUANTKIT_WRITES_BOOL
    case TYPE_BOOL: ((uint8_t *)buffer)[at] = (uint8_t)quantized(form, value, 0, 1); break;
#endif
#ifdef QUANTKIT_WRITES_INT8
    case TYPE_INT8: ((int8_t *)buffer)[at] = (int8_t)quantized(form, value, -128, 127); break;
#endif
#ifdef QUANTKIT_WRITES_UINT8
    case TYPE_UINT8: ((uint8_t *)buffer)[at] = (uint8_t)quantized(form, value, 0, 255); break;
#endif
#ifdef QUANTKIT_WRITES_INT16
    case TYPE_INT16:
        ((int16_t *)buffer)[at] = (int16_t)quantized(form, value, -32768, 32767);
        break;
#endif
#ifdef QUANTKIT_WRITES_UINT16
    case TYPE_UINT16: ((uint16_t *)buffer)[at] = (uint16_t)quantized(form, value, 0, 65535); break;
#endif
#ifdef QUANTKIT_WRITES_INT32
    case TYPE_INT32: ((int32_t *)buffer)[at] = (int32_t)quantized(form, value, -2e9f, 2e9f); break;
#endif
#ifdef QUANTKIT_WRITES_UINT32
    case TYPE_UINT32: ((uint32_t *)buffer)[at] = (uint32_t)quantized(form, value, 0, 4e9f); break;
#endif
#ifdef QUANTKIT_WRITES_INT64
    case TYPE_INT64:
        ((int64_t *)buffer)[at] = (int64_t)quantized(form, value, -9e18f, 9e18f);
        break;
#endif
#ifdef QUANTKIT_WRITES_UINT64
    case TYPE_UINT64: ((uint64_t *)buffer)[at] = (uint64_t)quantized(form, value, 0, 1e19f); break;
#endif
#ifdef QUANTKIT_WRITES_FLOAT16
    case TYPE_FLOAT16: ((uint16_t *)buffer)[at] = half_bits(value); break;
#endif
#ifdef QUANTKIT_WRITES_FLOAT32
    case TYPE_FLOAT32: ((float *)buffer)[at] = value; break;
#endif
#ifdef QUANTKIT_WRITES_FLOAT64
    case TYPE_FLOAT64: ((double *)buffer)[at] = (double)value; break;
#endif
    default: break;
    }
}

/* The padding of rows and of channels holds zeros, as in the golden files. */
static void clear_padding(const buffer_form *form, void *buffer) {
    if (form->elements == form->values) return;
    for (size_t i = 0; i < quantkit_inputs[form->index].bytes; i++) ((uint8_t *)buffer)[i] = 0;
}
