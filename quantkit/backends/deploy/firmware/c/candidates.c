#include "tables.c"

/* ---- The scores that may be objects, best first ----
 * They are found a batch at a time, so any number of them needs the same memory. */

#if !defined(QUANTKIT_CANDIDATE_BATCH)
#define QUANTKIT_CANDIDATE_BATCH 64 /* 16 bytes of stack each. More saves passes over the scores. */
#endif

typedef struct {
    float score;
    int32_t group, cell, channel;
} candidate;

static float sigmoid(float logit) {
    return 1 / (1 + expf(-logit));
}

static float activated(const table_view *view, int32_t level) {
    float value = value_of(view->form, level);
    return view->table->needs_sigmoid ? sigmoid(value) : value;
}

static float value_in(const table_view *view, int32_t cell, int32_t channel) {
    return activated(view, level_in(view, cell, channel));
}

/* Return the lowest level whose value reaches the threshold, by bisection. */
static int32_t lowest_level(const table_view *view, float threshold) {
    int type = view->form->type;
    int32_t high = type < TYPE_INT16 ? 256 : type < TYPE_INT32 ? 65536 : 0x7F800000;
    int32_t low = -high;
    while (low < high) {
        int32_t middle = low + (int32_t)(((uint32_t)high - (uint32_t)low) / 2);
        if (activated(view, middle) >= threshold) high = middle;
        else low = middle + 1;
    }
    return low;
}

/* Quantized scores are often equal. As in the report, the earlier one then wins. */
static int is_better(const candidate *a, const candidate *b) {
    if (a->score > b->score || a->score < b->score) return a->score > b->score;
    if (a->group != b->group) return a->group < b->group;
    return a->cell != b->cell ? a->cell < b->cell : a->channel < b->channel;
}

typedef struct {
    candidate after; /* the last of the batch before */
    int count;
    candidate best[QUANTKIT_CANDIDATE_BATCH];
} candidate_batch;

static void offer(candidate_batch *batch, const candidate *found) {
    if (!is_better(&batch->after, found)) return;
    int rank = batch->count < QUANTKIT_CANDIDATE_BATCH ? batch->count++ : QUANTKIT_CANDIDATE_BATCH;
    for (; rank > 0 && is_better(found, &batch->best[rank - 1]); rank--)
        if (rank < QUANTKIT_CANDIDATE_BATCH) batch->best[rank] = batch->best[rank - 1];
    if (rank < QUANTKIT_CANDIDATE_BATCH) batch->best[rank] = *found;
}

static void search_group(const void *const *outputs, int32_t group, float threshold,
                         candidate_batch *batch) {
    table_view scores = find_table(outputs, QUANTKIT_HOLDS_SCORES, group);
    int32_t cells = scores.table->cells;
#ifdef QUANTKIT_USES_OBJECTNESS
    /* Rounding lifts no score above 2, so each factor needs half the threshold. */
    table_view objectness = find_table(outputs, QUANTKIT_HOLDS_OBJECTNESS, group);
    int32_t least_object = lowest_level(&objectness, threshold / 2);
    int32_t least = lowest_level(&scores, threshold / 2);
#else
    int32_t least = lowest_level(&scores, threshold);
#endif
#ifdef QUANTKIT_USES_COUNT
    table_view count = find_table(outputs, QUANTKIT_HOLDS_COUNT, 0);
    if (class_in(&count, 0) < cells) cells = class_in(&count, 0);
#endif
    for (int32_t cell = 0; cell < cells; cell++) {
#ifdef QUANTKIT_USES_OBJECTNESS
        if (level_in(&objectness, cell, 0) < least_object) continue;
        float factor = value_in(&objectness, cell, 0);
#else
        float factor = 1;
#endif
#ifdef QUANTKIT_USES_BEST_CHANNEL
        int32_t first = best_channel(&scores, cell), end = first + 1;
#else
        int32_t first = 0, end = scores.table->channels;
#endif
        for (int32_t channel = first; channel < end; channel++) {
            int32_t level = level_in(&scores, cell, channel);
            if (level < least) continue;
            candidate found = {factor * activated(&scores, level), group, cell, channel};
            if (found.score >= threshold && found.score > QUANTKIT_LEAST_SCORE)
                offer(batch, &found);
        }
    }
}

/* Replace a batch by the next. An empty one is before the first. */
static void next_batch(const void *const *outputs, float threshold, candidate_batch *batch) {
    batch->after = batch->count ? batch->best[batch->count - 1] : (candidate){INFINITY, -1, 0, 0};
    batch->count = 0;
    for (int32_t group = 0; group < QUANTKIT_NUM_GROUPS; group++)
        search_group(outputs, group, threshold, batch);
}
