#include "box_decoding.c"

/* ---- Fast NMS of oriented boxes (Bolya et al. 2019), as in Ultralytics ----
 * Any better box of the class suppresses, even one that is not kept. Overlap is ProbIoU: 1 minus
 * the Hellinger distance between the Gaussians of two boxes. */

typedef struct {
    float x, y, xx, yy, xy, determinant;
} gaussian;

static gaussian gaussian_of(const quantkit_box *box) {
    float width = box->right - box->left, height = box->bottom - box->top;
    float along = width * width / 12 + 1e-6f, across = height * height / 12 + 1e-6f;
    float cosine = cosf(box->angle), sine = sinf(box->angle);
    return (gaussian){
        .x = box->left + width / 2,
        .y = box->top + height / 2,
        .xx = along * cosine * cosine + across * sine * sine,
        .yy = along * sine * sine + across * cosine * cosine,
        .xy = (along - across) * cosine * sine,
        .determinant = along * across,
    };
}

static int overlap(const gaussian *a, const quantkit_box *other) {
    gaussian b = gaussian_of(other);
    float x = a->x - b.x, y = a->y - b.y;
    float xx = (a->xx + b.xx) / 2, yy = (a->yy + b.yy) / 2, xy = (a->xy + b.xy) / 2;
    float determinant = xx * yy - xy * xy;
    if (!(determinant > 0)) return 0;
    float distance = (yy * x * x + xx * y * y - 2 * xy * x * y) / (8 * determinant);
    float likeness = expf(-distance) * sqrtf(sqrtf(a->determinant * b.determinant) / determinant);
    return likeness >= 1 || 1 - sqrtf(1 - likeness) > QUANTKIT_NMS_IOU;
}

/* No list holds the suppressed boxes, so they are decoded again. */
static int is_suppressed(const void *const *outputs, const candidate *found,
                         const quantkit_box *box) {
    gaussian own = gaussian_of(box);
    for (int32_t group = 0; group < QUANTKIT_NUM_GROUPS; group++) {
        table_view scores = find_table(outputs, QUANTKIT_HOLDS_SCORES, group);
        int32_t least = lowest_level(&scores, found->score);
        for (int32_t cell = 0; cell < scores.table->cells; cell++) {
            int32_t level = level_in(&scores, cell, found->channel);
            if (level < least) continue;
            candidate rival = {activated(&scores, level), group, cell, found->channel};
            if (!is_better(&rival, found)) continue;
            quantkit_box other;
            decode_box(outputs, &rival, &other);
            if (overlap(&own, &other)) return 1;
        }
    }
    return 0;
}
