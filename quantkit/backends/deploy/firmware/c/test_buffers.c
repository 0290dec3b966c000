#include "reading.c"

/* ---- Comparing and filling buffers ---- */

static int32_t kept_position(const golden_buffer *golden, int32_t k) {
    return golden->positions ? golden->positions[k] : k;
}

static float error_at(const buffer_form *form, const golden_buffer *golden, const void *buffer,
                      int32_t k) {
    int32_t found = level_at(form, buffer, kept_position(golden, k));
    int32_t expected = level_at(form, golden->values, k);
    return found == expected ? 0 : fabsf(value_of(form, found) - value_of(form, expected));
}

static void spoil(void *buffer, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) ((uint8_t *)buffer)[i] = 0x55;
}

static void copy_element(const golden_buffer *golden, int32_t k, void *buffer, int32_t position) {
    const uint8_t *from = (const uint8_t *)golden->values + k * golden->element_bytes;
    uint8_t *to = (uint8_t *)buffer + position * golden->element_bytes;
    for (int32_t i = 0; i < golden->element_bytes; i++) to[i] = from[i];
}

static void fill(const buffer_form *form, const golden_buffer *golden, void *buffer) {
    for (int32_t i = 0; i < form->elements; i++) copy_element(golden, golden->count, buffer, i);
    for (int32_t k = 0; k < golden->count; k++)
        copy_element(golden, k, buffer, kept_position(golden, k));
}
