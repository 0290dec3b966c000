#include "layout.c"
#include "writing.c"

/* ---- An input that is neither an image nor a sound ---- */

int quantkit_prepare_values(int input, const float *values, void *buffer) {
    if (input < 0 || input >= QUANTKIT_NUM_INPUTS || !values || !buffer) return -1;
    const buffer_form *form = &input_forms[input];
    clear_padding(form, buffer);
    for (int32_t i = 0; i < form->values; i++)
        write_value(form, buffer, buffer_position(form, i), values[i]);
    return 0;
}
