/* ---- Greedy NMS within each class ---- */

static float shared_length(float start, float end, float other_start, float other_end) {
    if (other_start > start) start = other_start;
    if (other_end < end) end = other_end;
    return end > start ? end - start : 0;
}

static float area_of(const quantkit_box *box) {
    return (box->right - box->left) * (box->bottom - box->top);
}

static float iou(const quantkit_box *a, const quantkit_box *b) {
    float shared = shared_length(a->left, a->right, b->left, b->right) *
                   shared_length(a->top, a->bottom, b->top, b->bottom);
    float both = area_of(a) + area_of(b) - shared;
    return shared / (both > 1e-9f ? both : 1e-9f);
}

static int is_suppressed(const quantkit_box *box, const quantkit_box *kept, int count) {
    for (int i = 0; i < count; i++)
        if (kept[i].class_id == box->class_id && iou(&kept[i], box) > QUANTKIT_NMS_IOU) return 1;
    return 0;
}
