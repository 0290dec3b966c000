/* ---- The layout of a buffer ---- */

/* Return where the buffer holds this element of the float model's flat tensor. */
static int32_t buffer_position(const buffer_form *form, int32_t element) {
    int32_t position = 0;
    for (int i = form->rank - 1; i >= 0; i--) {
        const axis_form *axis = &form->axes[i];
        int32_t along = element % axis->size;
        position += along % axis->block * axis->step + along / axis->block * axis->block_step;
        element /= axis->size;
    }
    return position;
}
