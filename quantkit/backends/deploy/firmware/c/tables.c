#ifdef QUANTKIT_READS_IS_MODEL
#include "layout.c"
#endif
#include "reading.c"

/* ---- Reading the tables of deploy.h ---- */

typedef struct {
    const quantkit_table *table;
    const buffer_form *form;
    const void *buffer;
} table_view;

/* Return a table of this kind. Those of one `group` describe the same cells. */
static table_view find_table(const void *const *outputs, int holds, int32_t group) {
    const quantkit_table *table = quantkit_tables;
    while (table->holds != holds || group-- > 0) table++;
    const buffer_form *form = &table_forms[table->output];
    return (table_view){table, form, outputs[form->index]};
}

static inline int32_t level_in(const table_view *view, int32_t cell, int32_t channel) {
    int32_t position = quantkit_position(view->table, cell, channel);
#ifdef QUANTKIT_READS_IS_MODEL
    position = buffer_position(view->form, position);
#endif
    return level_at(view->form, view->buffer, position);
}
#ifdef QUANTKIT_USES_CLASS_IDS

/* A quantized class is not a whole number, and an empty row may have -1. */
static int32_t class_in(const table_view *view, int32_t cell) {
    float value = rintf(value_of(view->form, level_in(view, cell, 0)));
    return value > 2e9f ? 2000000000 : value > 0 ? (int32_t)value : 0;
}
#endif
#ifdef QUANTKIT_USES_BEST_CHANNEL

/* The first wins a tie. */
static int32_t best_channel(const table_view *view, int32_t cell) {
    int32_t best = 0, highest = level_in(view, cell, 0);
    for (int32_t channel = 1; channel < view->table->channels; channel++) {
        int32_t level = level_in(view, cell, channel);
        if (level <= highest) continue;
        best = channel;
        highest = level;
    }
    return best;
}
#endif
