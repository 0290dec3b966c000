#include "test_buffers.c"

/* ---- From the expected outputs to the answer ---- */
#ifndef QUANTKIT_HAS_CTC

static int is_near(float found, float expected, float tolerance) {
    return fabsf(found - expected) <= tolerance + 1e-4f * fabsf(expected);
}
#endif
#ifdef QUANTKIT_HAS_CLASSES

static int is_right(const void *const *outputs) {
    quantkit_class best[QUANTKIT_GOLDEN_ANSWERS];
    int count = quantkit_top_classes(outputs, best, QUANTKIT_GOLDEN_ANSWERS);
    if (count != QUANTKIT_GOLDEN_ANSWERS) return 0;
    for (int i = 0; i < count; i++) {
        if (best[i].class_id != golden_answer[i].class_id) return 0;
        if (!is_near(best[i].score, golden_answer[i].score, 1e-5f)) return 0;
    }
    return 1;
}
#endif
#ifdef QUANTKIT_HAS_CTC

static int is_right(const void *const *outputs) {
    static int32_t classes[QUANTKIT_GOLDEN_ANSWERS + 1];
    int count = quantkit_read_classes(outputs, classes, QUANTKIT_GOLDEN_ANSWERS);
    if (count != QUANTKIT_GOLDEN_ANSWERS) return 0;
    for (int i = 0; i < count; i++)
        if (classes[i] != golden_answer[i]) return 0;
#ifdef QUANTKIT_NUM_CLASS_NAMES
    static char text[sizeof golden_text];
    if (quantkit_read_text(outputs, text, (int)sizeof text) != (int)sizeof text - 1) return 0;
    for (size_t i = 0; i < sizeof text; i++)
        if ((uint8_t)text[i] != golden_text[i]) return 0;
#endif
    return 1;
}
#endif
#ifdef QUANTKIT_HAS_BOXES

#define PIXEL_TOLERANCE 0.05f

static int is_same_box(const quantkit_box *a, const quantkit_box *b) {
    int same = a->class_id == b->class_id && is_near(a->score, b->score, 1e-5f);
    same &= is_near(a->left, b->left, PIXEL_TOLERANCE) && is_near(a->top, b->top, PIXEL_TOLERANCE);
    same &= is_near(a->right, b->right, PIXEL_TOLERANCE);
    same &= is_near(a->bottom, b->bottom, PIXEL_TOLERANCE);
#ifdef QUANTKIT_ANGLE_FORMAT
    same &= is_near(a->angle, b->angle, 1e-3f);
    for (int i = 0; i < 8; i++)
        same &= is_near(a->corners[i / 2][i % 2], b->corners[i / 2][i % 2], PIXEL_TOLERANCE);
#endif
#ifdef QUANTKIT_KEYPOINT_FORMAT
    for (int i = 0; i < 3 * QUANTKIT_NUM_KEYPOINTS; i++) {
        float tolerance = i % 3 < 2 ? PIXEL_TOLERANCE : 1e-3f;
        same &= is_near(a->keypoints[i / 3][i % 3], b->keypoints[i / 3][i % 3], tolerance);
    }
#endif
#ifdef QUANTKIT_NUM_MASK_COEFFICIENTS
    for (int i = 0; i < QUANTKIT_NUM_MASK_COEFFICIENTS; i++)
        same &= is_near(a->mask_coefficients[i], b->mask_coefficients[i], 1e-3f);
#endif
    return same;
}

/* Two scores that are almost equal may come in either order. */
static int is_right(const void *const *outputs) {
    static quantkit_box boxes[QUANTKIT_GOLDEN_CAPACITY];
    const quantkit_placement *placement = NULL;
#ifdef QUANTKIT_GOLDEN_PLACED_INPUT
    const quantkit_image *image = &golden_images[QUANTKIT_GOLDEN_PLACED_INPUT];
    quantkit_placement place;
    if (quantkit_place(QUANTKIT_GOLDEN_PLACED_INPUT, image->width, image->height, &place)) return 0;
    placement = &place;
#endif
    int count = quantkit_find_boxes(outputs, placement, QUANTKIT_GOLDEN_THRESHOLD, boxes,
                                    QUANTKIT_GOLDEN_CAPACITY);
    if (count != QUANTKIT_GOLDEN_ANSWERS) return 0;
    for (int expected = 0; expected < count; expected++) {
        int i = 0;
        while (i < count && !is_same_box(&boxes[i], &golden_answer[expected])) i++;
        if (i == count) return 0;
    }
    return 1;
}
#endif

static int check_answer(void *const *outputs) {
#ifdef QUANTKIT_READS_DECODE_FILE
    outputs = decoded_buffers;
    for (size_t i = 0; i < sizeof table_forms / sizeof *table_forms; i++)
        fill(&table_forms[i], &golden_decoded[i], outputs[i]);
#else
    for (int i = 0; i < QUANTKIT_NUM_OUTPUTS; i++)
        fill(&output_forms[i], &golden_outputs[i], outputs[i]);
#endif
    int passed = is_right((const void *const *)outputs);
    QUANTKIT_PRINT("answer, from the expected outputs: %s\n", passed ? "ok" : "DIFFERS");
    return !passed;
}
