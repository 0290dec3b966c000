#include "tables.c"

/* ---- Greedy CTC decoding ---- */

typedef struct {
    table_view steps;
    int32_t step, previous;
} ctc_reader;

static ctc_reader start_reading(const void *const *outputs) {
    return (ctc_reader){find_table(outputs, quantkit_tables[0].holds, 0), 0, QUANTKIT_BLANK_CLASS};
}

/* Return the next class that is neither a repeat nor the blank, or -1 at the end. */
static int32_t next_class(ctc_reader *reader) {
    while (reader->step < reader->steps.table->cells) {
#ifdef QUANTKIT_USES_CLASS_IDS
        int32_t id = class_in(&reader->steps, reader->step++);
#else
        int32_t id = best_channel(&reader->steps, reader->step++);
#endif
        int is_new = id != reader->previous && id != QUANTKIT_BLANK_CLASS;
        reader->previous = id;
        if (is_new && id < QUANTKIT_CLASS_COUNT) return id;
    }
    return -1;
}

int quantkit_read_classes(const void *const *outputs, int32_t *classes, int capacity) {
    if (!outputs || capacity < 0 || (capacity && !classes)) return -1;
    ctc_reader reader = start_reading(outputs);
    int count = 0;
    for (int32_t id = next_class(&reader); id >= 0; id = next_class(&reader), count++)
        if (count < capacity) classes[count] = id;
    return count;
}
#ifdef QUANTKIT_NUM_CLASS_NAMES

int quantkit_read_text(const void *const *outputs, char *text, int size) {
    if (!outputs || !text || size < 1) return -1;
    ctc_reader reader = start_reading(outputs);
    int length = 0, whole = 0;
    for (int32_t id = next_class(&reader); id >= 0; id = next_class(&reader)) {
        for (const char *byte = quantkit_class_names[id]; *byte; byte++, length++)
            if (length < size) text[length] = *byte;
        if (length < size) whole = length;
    }
    text[whole] = '\0';
    return length;
}
#endif
