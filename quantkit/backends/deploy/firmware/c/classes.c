#include "tables.c"

/* ---- The best classes ---- */
#ifdef QUANTKIT_USES_CLASS_IDS

int quantkit_top_classes(const void *const *outputs, quantkit_class *best, int capacity) {
    if (!outputs || !best || capacity < 1) return -1;
    table_view ids = find_table(outputs, QUANTKIT_HOLDS_CLASSES, 0);
    *best = (quantkit_class){class_in(&ids, 0), 1};
    return 1;
}
#else
#ifdef QUANTKIT_USES_SOFTMAX

/* The chip leaves the model's last Softmax to the host. */
static void apply_softmax(const table_view *scores, quantkit_class *best, int count) {
    float highest = best[0].score, total = 0;
    for (int32_t id = 0; id < scores->table->channels; id++)
        total += expf(value_of(scores->form, level_in(scores, 0, id)) - highest);
    for (int i = 0; i < count; i++) best[i].score = expf(best[i].score - highest) / total;
}
#endif

int quantkit_top_classes(const void *const *outputs, quantkit_class *best, int capacity) {
    if (!outputs || !best || capacity < 1) return -1;
    table_view scores = find_table(outputs, QUANTKIT_HOLDS_SCORES, 0);
    int count = 0;
    for (int32_t id = 0; id < scores.table->channels; id++) {
        int32_t level = level_in(&scores, 0, id);
        int rank = count < capacity ? count++ : capacity;
        /* The lower class wins a tie. */
        for (; rank > 0 && level > level_in(&scores, 0, best[rank - 1].class_id); rank--)
            if (rank < capacity) best[rank].class_id = best[rank - 1].class_id;
        if (rank < capacity) best[rank].class_id = id;
    }
    for (int i = 0; i < count; i++)
        best[i].score = value_of(scores.form, level_in(&scores, 0, best[i].class_id));
#ifdef QUANTKIT_USES_SOFTMAX
    apply_softmax(&scores, best, count);
#endif
    return count;
}
#endif
