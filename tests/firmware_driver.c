/* Calls the functions of deploy.c for a test. A request is the function's number, five integers and
 * some arrays. The reply is its result and the same arrays. Each array has an allocation of its
 * exact size, so that the sanitizer sees any access beyond it. */
#include <stdio.h>
#include <stdlib.h>

#include "deploy.h"

enum { IMAGE, AUDIO, PUSH, STREAM, INPUT_VALUES, OUTPUT_VALUES, CLASSES, TEXT, BOXES };

static int call(int32_t function, const int32_t *n, void **a) {
#ifdef QUANTKIT_HAS_AUDIO
    static quantkit_stream stream;
    static int is_started;
    if (!is_started++) {
        stream.history[0] = 12345;
        quantkit_stream_start(&stream);
    }
#endif
    switch (function) {
#ifdef QUANTKIT_HAS_IMAGES
    case IMAGE: {
        const uint8_t *top = (const uint8_t *)a[0] + (n[3] < 0 ? (1 - n[2]) * n[3] : 0);
        quantkit_image image = {top, n[1], n[2], n[3], n[4]};
        return quantkit_prepare_image(n[0], &image, a[1], a[2]);
    }
#endif
#ifdef QUANTKIT_HAS_AUDIO
    case AUDIO: return quantkit_prepare_audio(n[0], a[0], n[1], a[1], &stream.scratch);
    case PUSH: quantkit_stream_push(&stream, a[0]); return 0;
    case STREAM: return quantkit_prepare_stream(n[0], &stream, a[0]);
#endif
#ifdef QUANTKIT_HAS_INPUT_VALUES
    case INPUT_VALUES: return quantkit_prepare_values(n[0], a[0], a[1]);
#endif
#ifdef QUANTKIT_HAS_OUTPUT_VALUES
    case OUTPUT_VALUES: return quantkit_read_values(n[0], a[0], a[1]);
#endif
#ifdef QUANTKIT_HAS_CLASSES
    case CLASSES: return quantkit_top_classes((const void *const *)(a + 1), a[0], n[0]);
#endif
#ifdef QUANTKIT_HAS_CTC
    case CLASSES: return quantkit_read_classes((const void *const *)(a + 1), a[0], n[0]);
#ifdef QUANTKIT_NUM_CLASS_NAMES
    case TEXT: return quantkit_read_text((const void *const *)(a + 1), a[0], n[0]);
#endif
#endif
#ifdef QUANTKIT_HAS_BOXES
    case BOXES:
        return quantkit_find_boxes((const void *const *)(a + 3), a[1], *(float *)a[2], a[0], n[0]);
#endif
    default: abort();
    }
}

int main(void) {
    int32_t head[7], sizes[32];
    void *arrays[32];
    while (fread(head, sizeof head, 1, stdin)) {
        for (int i = 0; i < head[6]; i++) {
            if (!fread(&sizes[i], sizeof *sizes, 1, stdin)) return 1;
            arrays[i] = sizes[i] ? malloc((size_t)sizes[i]) : NULL;
            if (sizes[i] && !fread(arrays[i], (size_t)sizes[i], 1, stdin)) return 1;
        }
        int32_t result = call(head[0], head + 1, arrays);
        fwrite(&result, sizeof result, 1, stdout);
        for (int i = 0; i < head[6]; i++) {
            if (sizes[i]) fwrite(arrays[i], (size_t)sizes[i], 1, stdout);
            free(arrays[i]);
        }
        fflush(stdout);
    }
    return 0;
}
