/* ---- Where an image lies on the input ---- */

#define LONGEST_SIDE 65535

static const image_form *image_form_of(int input) {
    for (size_t i = 0; i < sizeof image_forms / sizeof *image_forms; i++)
        if (image_forms[i].input == input) return &image_forms[i];
    return NULL;
}
#ifdef QUANTKIT_USES_FITTING

static int32_t scaled_side(int32_t side, double scale) {
    int32_t scaled = (int32_t)rint(side * scale);
    return scaled > 1 ? scaled : 1;
}

/* Fit the whole image into the input. Only pad-right may squeeze it. */
static void fit_inside(const image_form *form, quantkit_placement *place) {
    double across = (double)form->width / place->image_width;
    double down = (double)form->height / place->image_height;
    double scale = across < down ? across : down;
    place->width = scaled_side(place->image_width, scale);
    if (form->resize != RESIZE_PAD_RIGHT) place->height = scaled_side(place->image_height, scale);
    if (form->resize == RESIZE_LETTERBOX) {
        place->left = (form->width - place->width) / 2;
        place->top = (form->height - place->height) / 2;
    }
}
#endif
#ifdef QUANTKIT_USES_CENTER_CROP

/* As in torchvision, padding rounds down, and a crop rounds to even. */
static int32_t centred(int32_t spare) {
    int32_t half = spare / 2;
    return spare < 0 && spare % 2 && half % 2 ? half - 1 : half;
}

static void crop_centre(const image_form *form, quantkit_placement *place) {
    int64_t width = place->image_width, height = place->image_height;
    int is_narrow = form->width * height > form->height * width;
    int64_t to = is_narrow ? form->width : form->height, from = is_narrow ? width : height;
    if (form->resize_short) {
        to = form->resize_short;
        from = width < height ? width : height;
    }
    place->width = (int32_t)(width * to / from);
    place->height = (int32_t)(height * to / from);
    place->left = centred(form->width - place->width);
    place->top = centred(form->height - place->height);
}
#endif

int quantkit_place(int input, int32_t width, int32_t height, quantkit_placement *placement) {
    const image_form *form = image_form_of(input);
    if (!form || !placement) return -1;
    if (width < 1 || width > LONGEST_SIDE || height < 1 || height > LONGEST_SIDE) return -1;
    *placement = (quantkit_placement){width, height, 0, 0, form->width, form->height};
#ifdef QUANTKIT_USES_CENTER_CROP
    if (form->resize == RESIZE_CENTER_CROP) crop_centre(form, placement);
#endif
#ifdef QUANTKIT_USES_FITTING
    if (form->resize != RESIZE_STRETCH && form->resize != RESIZE_CENTER_CROP)
        fit_inside(form, placement);
#endif
    return 0;
}
