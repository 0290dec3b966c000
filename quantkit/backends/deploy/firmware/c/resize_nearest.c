#include "pixels.c"

/* ---- Resizing as Pillow's NEAREST does ----
 * It adds up its steps, and their rounding decides where a centre falls between two pixels. */

static double after_steps(int32_t count, double step) {
    double position = step / 2;
    while (count-- > 0) position += step;
    return position;
}

static int32_t pixel_under(double position, int32_t size) {
    return position < size ? (int32_t)position : size - 1;
}

static void resize_to_nearest(const image_job *job) {
    const quantkit_placement *place = &job->place;
    double across = (double)place->image_width / place->width;
    double down = (double)place->image_height / place->height;
    double start = after_steps(job->left - place->left, across);
    double row = after_steps(job->top - place->top, down);
    for (int32_t y = job->top; y < job->bottom; y++, row += down) {
        int32_t pixel[4], old_y = pixel_under(row, place->image_height);
        double column = start;
        for (int32_t x = job->left; x < job->right; x++, column += across) {
            read_pixel(job, pixel_under(column, place->image_width), old_y, pixel);
            write_pixel(job, x, y, pixel);
        }
    }
}
