#include "writing.c"

/* ---- Reading the image's pixels, and writing the input's ---- */

typedef struct {
    const image_form *form;
    const uint8_t *pixels;
    quantkit_placement place;
    int32_t left, top, right, bottom; /* the part of the input that the image covers */
    int32_t pixel_bytes, red, green, blue; /* the size of a pixel, and where its colours are */
    ptrdiff_t x_bytes, y_bytes;            /* from one pixel of the image to the next */
    int32_t x_step, y_step;                /* and of the buffer */
    void *buffer;
} image_job;

/* Give the input's channels, in RGB order. Grey has Pillow's weights. */
static inline void read_pixel(const image_job *job, int32_t x, int32_t y, int32_t *pixel) {
    const uint8_t *bytes = job->pixels + y * job->y_bytes + x * job->x_bytes;
    int32_t red = bytes[job->red], green = bytes[job->green], blue = bytes[job->blue];
    int is_grey = job->form->channels == 1;
    pixel[0] = is_grey ? (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16 : red;
    pixel[1] = green;
    pixel[2] = blue;
    pixel[3] = job->pixel_bytes == 4 ? bytes[3] : 255;
}

/* As in calibration, each item of a batch gets the image. */
static void write_pixel(const image_job *job, int32_t x, int32_t y, const int32_t *pixel) {
    const image_form *form = job->form;
    for (int32_t c = 0; c < form->channels; c++) {
        float level = (float)pixel[form->is_bgr && c < 3 ? 2 - c : c];
        float value = (level - form->mean[c]) / form->std[c];
        int32_t at = x * job->x_step + y * job->y_step + c * form->channel_step;
        for (int32_t item = 0; item < form->batch; item++, at += form->batch_step)
            write_value(&input_forms[form->input], job->buffer, at, value);
    }
}
