#include "box_decoding.c"
#ifdef QUANTKIT_USES_EXTRAS
#include "box_extras.c"
#endif
#ifdef QUANTKIT_USES_NMS
#include "nms.c"
#endif
#ifdef QUANTKIT_USES_ORIENTED_NMS
#include "nms_oriented.c"
#endif

/* ---- From the outputs to boxes in the image ---- */

static void move_point(const quantkit_placement *place, float *x, float *y) {
    float width = (float)place->image_width, height = (float)place->image_height;
    *x = (*x - (float)place->left) / (float)place->width * width;
    *y = (*y - (float)place->top) / (float)place->height * height;
#ifndef QUANTKIT_ANGLE_FORMAT
    *x = *x > width ? width : *x > 0 ? *x : 0;
    *y = *y > height ? height : *y > 0 ? *y : 0;
#endif
}

static void move_to_image(const quantkit_placement *place, quantkit_box *box) {
    move_point(place, &box->left, &box->top);
    move_point(place, &box->right, &box->bottom);
#ifdef QUANTKIT_ANGLE_FORMAT
    for (int i = 0; i < 4; i++) move_point(place, &box->corners[i][0], &box->corners[i][1]);
#endif
#ifdef QUANTKIT_KEYPOINT_FORMAT
    for (int i = 0; i < QUANTKIT_NUM_KEYPOINTS; i++)
        move_point(place, &box->keypoints[i][0], &box->keypoints[i][1]);
#endif
}

int quantkit_find_boxes(const void *const *outputs, const quantkit_placement *placement,
                        float threshold, quantkit_box *boxes, int capacity) {
    if (!outputs || !boxes || capacity < 1) return -1;
#ifdef QUANTKIT_MAX_DETECTIONS
    if (capacity > QUANTKIT_MAX_DETECTIONS) capacity = QUANTKIT_MAX_DETECTIONS;
#endif
    candidate_batch batch = {.count = 0};
    int count = 0;
    for (int32_t seen = 0; seen < QUANTKIT_MAX_CANDIDATES && count < capacity; seen++) {
        int rank = (int)(seen % QUANTKIT_CANDIDATE_BATCH);
        if (rank == 0) next_batch(outputs, threshold, &batch);
        if (rank >= batch.count) break;
        decode_box(outputs, &batch.best[rank], &boxes[count]);
#ifdef QUANTKIT_USES_NMS
        if (is_suppressed(&boxes[count], boxes, count)) continue;
#endif
#ifdef QUANTKIT_USES_ORIENTED_NMS
        if (is_suppressed(outputs, &batch.best[rank], &boxes[count])) continue;
#endif
#ifdef QUANTKIT_USES_EXTRAS
        decode_extras(outputs, &batch.best[rank], &boxes[count]);
#endif
        count++;
    }
    for (int i = 0; placement && i < count; i++) move_to_image(placement, &boxes[i]);
    return count;
}
