#include "layout.c"
#include "reading.c"

/* ---- An output as the float model has it ---- */

int quantkit_read_values(int output, const void *buffer, float *values) {
    if (output < 0 || output >= QUANTKIT_NUM_OUTPUTS || !buffer || !values) return -1;
    const buffer_form *form = &output_forms[output];
    for (int32_t i = 0; i < form->values; i++)
        values[i] = value_of(form, level_at(form, buffer, buffer_position(form, i)));
    return 0;
}
