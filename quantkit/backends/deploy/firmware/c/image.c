#include "placement.c"
#ifdef QUANTKIT_USES_PILLOW
#include "resize_pillow.c"
#endif
#ifdef QUANTKIT_USES_NEAREST
#include "resize_nearest.c"
#endif
#ifdef QUANTKIT_USES_OPENCV
#include "resize_opencv.c"
#endif

/* ---- From an image to the input ---- */

/* Return 0 if the format is unknown. */
static int find_colours(image_job *job, int format) {
    int is_bgr = format == QUANTKIT_BGR || format == QUANTKIT_BGRA;
    int has_alpha = format == QUANTKIT_RGBA || format == QUANTKIT_BGRA;
    job->pixel_bytes = format == QUANTKIT_GREY ? 1 : has_alpha ? 4 : 3;
    if (format == QUANTKIT_GREY) return 1;
    job->red = is_bgr ? 2 : 0;
    job->green = 1;
    job->blue = is_bgr ? 0 : 2;
    return is_bgr || has_alpha || format == QUANTKIT_RGB;
}

static void find_covered_part(image_job *job) {
    const quantkit_placement *place = &job->place;
    int32_t right = place->left + place->width, bottom = place->top + place->height;
    job->left = place->left > 0 ? place->left : 0;
    job->top = place->top > 0 ? place->top : 0;
    job->right = right < job->form->width ? right : job->form->width;
    job->bottom = bottom < job->form->height ? bottom : job->form->height;
}

static void pad_the_rest(const image_job *job) {
    int32_t level = job->form->pad_value, pixel[4] = {level, level, level, level};
    for (int32_t y = 0; y < job->form->height; y++)
        for (int32_t x = 0; x < job->form->width; x++)
            if (x < job->left || x >= job->right || y < job->top || y >= job->bottom)
                write_pixel(job, x, y, pixel);
}

int quantkit_prepare_image(int input, const quantkit_image *image, void *buffer,
                           quantkit_placement *placement) {
    image_job job = {.form = image_form_of(input), .buffer = buffer};
    if (!job.form || !image || !image->pixels || !buffer) return -1;
    if (quantkit_place(input, image->width, image->height, &job.place)) return -1;
    if (!find_colours(&job, image->format)) return -1;
    int32_t row_bytes = image->width * job.pixel_bytes;
    if (image->stride > -row_bytes && image->stride < row_bytes) return -1;

    if (placement) *placement = job.place;
    job.pixels = image->pixels;
    job.x_bytes = job.pixel_bytes;
    job.y_bytes = image->stride;
    job.x_step = job.form->x_step;
    job.y_step = job.form->y_step;
    find_covered_part(&job);
    clear_padding(&input_forms[input], buffer);
    pad_the_rest(&job);
    switch (job.form->filter) {
#ifdef QUANTKIT_USES_PILLOW
    case FILTER_BILINEAR:
    case FILTER_BICUBIC: resize_like_pillow(&job); break;
#endif
#ifdef QUANTKIT_USES_NEAREST
    case FILTER_NEAREST: resize_to_nearest(&job); break;
#endif
#ifdef QUANTKIT_USES_OPENCV
    case FILTER_OPENCV: resize_like_opencv(&job); break;
#endif
    default: return -1;
    }
    return 0;
}
