#include "pixels.c"

/* ---- Resizing as Pillow does ----
 * The filter widens as the image shrinks, so that every pixel counts. Rows are filtered first, and
 * rounded to 8 bits. The work goes in strips of columns, whose weights fit on the stack. */

#define WEIGHT_ONE INT32_C(0x400000)
#define STRIP_COLUMNS 32
#define STRIP_WEIGHTS 192

/* The pixels of one axis that make up one new pixel. */
typedef struct {
    int filter;
    int32_t first, taps;
    double centre, narrowing, total;
} kernel;

typedef struct {
    int32_t left, columns;
    uint16_t first[STRIP_COLUMNS], taps[STRIP_COLUMNS];
    int32_t weights[STRIP_WEIGHTS];
    kernel last; /* If one column has more weights than fit, this gives the rest. */
} strip;

static double filter_at(const kernel *k, int32_t tap) {
    double x = fabs((k->first + tap - k->centre + 0.5) * k->narrowing);
#ifdef QUANTKIT_USES_BICUBIC
    if (k->filter == FILTER_BICUBIC)
        return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
#endif
    return x < 1 ? 1 - x : 0;
}

static kernel kernel_at(int filter, int32_t position, int32_t old_size, int32_t new_size) {
    double scale = (double)old_size / new_size, widening = scale > 1 ? scale : 1;
    double reach = filter == FILTER_BICUBIC ? 2 * widening : widening;
    kernel k = {.filter = filter, .centre = (position + 0.5) * scale, .narrowing = 1 / widening};
    int32_t first = (int32_t)(k.centre - reach + 0.5), end = (int32_t)(k.centre + reach + 0.5);
    k.first = first > 0 ? first : 0;
    k.taps = (end < old_size ? end : old_size) - k.first;
    for (int32_t tap = 0; tap < k.taps; tap++) k.total += filter_at(&k, tap);
    return k;
}

static int32_t weight_at(const kernel *k, int32_t tap) {
    double weight = filter_at(k, tap) / k->total * WEIGHT_ONE;
    return (int32_t)(weight < 0 ? weight - 0.5 : weight + 0.5);
}

static int32_t in_8_bits(int32_t sum) {
    int32_t level = sum < 0 ? 0 : (sum + WEIGHT_ONE / 2) / WEIGHT_ONE;
    return level < 255 ? level : 255;
}

static void plan_strip(const image_job *job, int32_t left, strip *s) {
    const quantkit_placement *place = &job->place;
    int filter = job->form->filter;
    int32_t used = 0;
    s->left = left;
    for (s->columns = 0; s->columns < STRIP_COLUMNS && left < job->right; s->columns++, left++) {
        kernel k = kernel_at(filter, left - place->left, place->image_width, place->width);
        if (s->columns && used + k.taps > STRIP_WEIGHTS) break;
        s->first[s->columns] = (uint16_t)k.first;
        s->taps[s->columns] = (uint16_t)k.taps;
        s->last = k;
        for (int32_t tap = 0; tap < k.taps && used < STRIP_WEIGHTS; tap++)
            s->weights[used++] = weight_at(&k, tap);
    }
}

/* Filter one row of the image, and add it to the sums of a new row. */
static void add_row(const image_job *job, const strip *s, int32_t y, int32_t row_weight,
                    int32_t (*sums)[4]) {
    int32_t used = 0, channels = job->form->channels;
    for (int32_t column = 0; column < s->columns; column++) {
        int32_t pixel[4], across[4] = {0};
        for (int32_t tap = 0; tap < s->taps[column]; tap++) {
            int32_t weight = used < STRIP_WEIGHTS ? s->weights[used++] : weight_at(&s->last, tap);
            read_pixel(job, s->first[column] + tap, y, pixel);
            for (int32_t c = 0; c < channels; c++) across[c] += pixel[c] * weight;
        }
        for (int32_t c = 0; c < channels; c++) sums[column][c] += in_8_bits(across[c]) * row_weight;
    }
}

#ifdef QUANTKIT_USES_COLUMNS_FIRST
static image_job transposed(const image_job *job) {
    const quantkit_placement *p = &job->place;
    image_job other = *job;
    other.place =
        (quantkit_placement){p->image_height, p->image_width, p->top, p->left, p->height, p->width};
    other.left = job->top, other.top = job->left;
    other.right = job->bottom, other.bottom = job->right;
    other.x_bytes = job->y_bytes, other.y_bytes = job->x_bytes;
    other.x_step = job->y_step, other.y_step = job->x_step;
    return other;
}
#endif

static void resize_like_pillow(image_job *job) {
    const quantkit_placement *place = &job->place;
#ifdef QUANTKIT_USES_COLUMNS_FIRST
    /* The export's Pillow starts with the columns if they shrink much more than the rows. */
    int32_t lost_rows = place->image_height - place->height;
    if (lost_rows > 0 && lost_rows / 2 + lost_rows % 2 > place->image_width - place->width)
        *job = transposed(job);
#endif
    int filter = job->form->filter;
    strip s = {0};
    for (int32_t left = job->left; left < job->right; left += s.columns) {
        plan_strip(job, left, &s);
        for (int32_t y = job->top; y < job->bottom; y++) {
            kernel k = kernel_at(filter, y - place->top, place->image_height, place->height);
            int32_t sums[STRIP_COLUMNS][4] = {{0}};
            for (int32_t tap = 0; tap < k.taps; tap++)
                add_row(job, &s, k.first + tap, weight_at(&k, tap), sums);
            for (int32_t column = 0; column < s.columns; column++) {
                for (int c = 0; c < 4; c++) sums[column][c] = in_8_bits(sums[column][c]);
                write_pixel(job, s.left + column, y, sums[column]);
            }
        }
    }
}
