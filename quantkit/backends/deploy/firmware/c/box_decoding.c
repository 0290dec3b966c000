#include "candidates.c"

/* ---- From a candidate's cell to its box, in pixels of the input ---- */

typedef struct {
    float x, y;
} point;
#ifdef QUANTKIT_COORDINATE_SCALE

static const float coordinate_scale[] = QUANTKIT_COORDINATE_SCALE;
#else

static point cell_on_grid(const table_view *view, int32_t cell) {
    return (point){(float)(cell % view->table->columns), (float)(cell / view->table->columns)};
}
#endif
#ifdef QUANTKIT_ANGLE_FORMAT

static point turned(point p, float angle) {
    float cosine = cosf(angle), sine = sinf(angle);
    return (point){p.x * cosine - p.y * sine, p.x * sine + p.y * cosine};
}

static float angle_of(const void *const *outputs, const candidate *found) {
    table_view angles = find_table(outputs, QUANTKIT_HOLDS_ANGLES, found->group);
#ifdef QUANTKIT_ANGLE_FORMAT_IS_YOLOV8
    return (value_in(&angles, found->cell, 0) - 0.25f) * 3.14159265f;
#else
    return value_in(&angles, found->cell, 0);
#endif
}
#endif
#ifdef QUANTKIT_DFL_BINS

/* Return the mean bin of a softmax. */
static float box_value(const table_view *boxes, int32_t cell, int32_t side) {
    float logits[QUANTKIT_DFL_BINS], highest = -INFINITY, total = 0, moment = 0;
    for (int32_t bin = 0; bin < QUANTKIT_DFL_BINS; bin++) {
        logits[bin] = value_in(boxes, cell, side * QUANTKIT_DFL_BINS + bin);
        if (logits[bin] > highest) highest = logits[bin];
    }
    for (int32_t bin = 0; bin < QUANTKIT_DFL_BINS; bin++) {
        float share = expf(logits[bin] - highest);
        total += share;
        moment += share * (float)bin;
    }
    return moment / total;
}
#else

static float box_value(const table_view *boxes, int32_t cell, int32_t side) {
    return value_in(boxes, cell, side);
}
#endif

static void decode_box(const void *const *outputs, const candidate *found, quantkit_box *box) {
    table_view boxes = find_table(outputs, QUANTKIT_HOLDS_BOXES, found->group);
    point a = {box_value(&boxes, found->cell, 0), box_value(&boxes, found->cell, 1)};
    point b = {box_value(&boxes, found->cell, 2), box_value(&boxes, found->cell, 3)};
#ifdef QUANTKIT_COORDINATE_SCALE
    point unit = {coordinate_scale[0], coordinate_scale[1]};
#else
    point unit = {(float)boxes.table->stride, (float)boxes.table->stride};
    point cell = cell_on_grid(&boxes, found->cell);
#endif
#ifdef QUANTKIT_ANGLE_FORMAT
    box->angle = angle_of(outputs, found);
#endif
#ifdef QUANTKIT_BOX_FORMAT_IS_XYWH
    point centre = a, size = b;
#endif
#ifdef QUANTKIT_BOX_FORMAT_IS_XYXY
    point centre = {(a.x + b.x) / 2, (a.y + b.y) / 2}, size = {b.x - a.x, b.y - a.y};
#endif
#ifdef QUANTKIT_BOX_FORMAT_IS_DISTANCES
    point offset = {(b.x - a.x) / 2, (b.y - a.y) / 2}, size = {a.x + b.x, a.y + b.y};
#ifdef QUANTKIT_ANGLE_FORMAT
    offset = turned(offset, box->angle);
#endif
    point centre = {cell.x + QUANTKIT_CELL_ORIGIN + offset.x,
                    cell.y + QUANTKIT_CELL_ORIGIN + offset.y};
#endif
#ifdef QUANTKIT_BOX_FORMAT_IS_YOLOV5
    point centre = {2 * a.x - 0.5f + cell.x, 2 * a.y - 0.5f + cell.y};
    point size = {4 * b.x * b.x * boxes.table->anchor_width / unit.x,
                  4 * b.y * b.y * boxes.table->anchor_height / unit.y};
#endif
#ifdef QUANTKIT_BOX_FORMAT_IS_YOLOX
    point centre = {a.x + cell.x, a.y + cell.y};
    point size = {expf(b.x < 8 ? b.x : 8), expf(b.y < 8 ? b.y : 8)}; /* at most 3,000 strides */
#endif
    box->left = (centre.x - size.x / 2) * unit.x;
    box->top = (centre.y - size.y / 2) * unit.y;
    box->right = (centre.x + size.x / 2) * unit.x;
    box->bottom = (centre.y + size.y / 2) * unit.y;
    box->score = found->score;
#ifdef QUANTKIT_USES_CLASS_IDS
    table_view classes = find_table(outputs, QUANTKIT_HOLDS_CLASSES, found->group);
    box->class_id = class_in(&classes, found->cell);
#else
    box->class_id = found->channel;
#endif
}
