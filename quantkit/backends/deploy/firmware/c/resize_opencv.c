#include "pixels.c"

/* ---- Resizing as OpenCV's INTER_LINEAR does: four pixels count, at any scale ---- */

typedef struct {
    int32_t before, after;
    double share; /* of the pixel after */
} neighbours;

static neighbours neighbours_of(int32_t position, int32_t old_size, int32_t new_size) {
    double centre = (position + 0.5) * old_size / new_size - 0.5;
    centre = centre < 0 ? 0 : centre > old_size - 1 ? old_size - 1 : centre;
    int32_t before = (int32_t)centre;
    return (neighbours){before, before + 1 < old_size ? before + 1 : before, centre - before};
}

#define MIX(first, second, share) ((first) * (1 - (share)) + (second) * (share))

/* Doubles are slow on a microcontroller, so they only decide what floats leave close to a tie. */
static int32_t mixed(int32_t (*p)[4], int32_t c, double across, double down) {
    float x = (float)across, y = (float)down;
    float left = MIX((float)p[0][c], (float)p[1][c], y);
    float right = MIX((float)p[2][c], (float)p[3][c], y);
    float quick = MIX(left, right, x) + 0.5f, fraction = quick - (float)(int32_t)quick;
    if (fraction > 0.001f && fraction < 0.999f) return (int32_t)quick;
    return (int32_t)(MIX(MIX(p[0][c], p[1][c], down), MIX(p[2][c], p[3][c], down), across) + 0.5);
}

static void resize_like_opencv(const image_job *job) {
    const quantkit_placement *place = &job->place;
    for (int32_t y = job->top; y < job->bottom; y++) {
        neighbours rows = neighbours_of(y - place->top, place->image_height, place->height);
        for (int32_t x = job->left; x < job->right; x++) {
            neighbours columns = neighbours_of(x - place->left, place->image_width, place->width);
            int32_t corners[4][4], pixel[4] = {0};
            read_pixel(job, columns.before, rows.before, corners[0]);
            read_pixel(job, columns.before, rows.after, corners[1]);
            read_pixel(job, columns.after, rows.before, corners[2]);
            read_pixel(job, columns.after, rows.after, corners[3]);
            for (int32_t c = 0; c < job->form->channels; c++)
                pixel[c] = mixed(corners, c, columns.share, rows.share);
            write_pixel(job, x, y, pixel);
        }
    }
}
