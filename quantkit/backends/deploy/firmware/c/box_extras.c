#include "box_decoding.c"

/* ---- What comes with a box that is kept ---- */

static void decode_extras(const void *const *outputs, const candidate *found, quantkit_box *box) {
#ifdef QUANTKIT_KEYPOINT_FORMAT
    table_view keypoints = find_table(outputs, QUANTKIT_HOLDS_KEYPOINTS, found->group);
    int32_t width = keypoints.table->channels / QUANTKIT_NUM_KEYPOINTS;
    for (int32_t k = 0; k < QUANTKIT_NUM_KEYPOINTS; k++) {
        float x = value_in(&keypoints, found->cell, k * width);
        float y = value_in(&keypoints, found->cell, k * width + 1);
        float score = width == 3 ? value_in(&keypoints, found->cell, k * width + 2) : 1;
#ifdef QUANTKIT_KEYPOINT_FORMAT_IS_XY
#ifdef QUANTKIT_COORDINATE_SCALE
        x *= coordinate_scale[0];
        y *= coordinate_scale[1];
#endif
#else
        point cell = cell_on_grid(&keypoints, found->cell);
#ifdef QUANTKIT_KEYPOINT_FORMAT_IS_YOLOV8
        x = (2 * x + cell.x) * (float)keypoints.table->stride;
        y = (2 * y + cell.y) * (float)keypoints.table->stride;
#else
        x = (x + 0.5f + cell.x) * (float)keypoints.table->stride;
        y = (y + 0.5f + cell.y) * (float)keypoints.table->stride;
#endif
        if (width == 3) score = sigmoid(score);
#endif
        box->keypoints[k][0] = x;
        box->keypoints[k][1] = y;
        box->keypoints[k][2] = score;
    }
#endif
#ifdef QUANTKIT_ANGLE_FORMAT
    point half = {(box->right - box->left) / 2, (box->bottom - box->top) / 2};
    for (int i = 0; i < 4; i++) { /* clockwise from the top left */
        point corner = {i == 1 || i == 2 ? half.x : -half.x, i < 2 ? -half.y : half.y};
        corner = turned(corner, box->angle);
        box->corners[i][0] = box->left + half.x + corner.x;
        box->corners[i][1] = box->top + half.y + corner.y;
    }
    (void)outputs, (void)found;
#endif
#ifdef QUANTKIT_NUM_MASK_COEFFICIENTS
    table_view mix = find_table(outputs, QUANTKIT_HOLDS_MASK_COEFFICIENTS, found->group);
    for (int32_t i = 0; i < QUANTKIT_NUM_MASK_COEFFICIENTS; i++)
        box->mask_coefficients[i] = value_in(&mix, found->cell, i);
#endif
}
