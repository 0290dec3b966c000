/* A test of deploy.c, and of the model on a board, with one raw sample. Written by quantkit.
 *
 *     cc deploy.c self_test.c -lm && ./a.out
 *
 * On a board, define QUANTKIT_NO_MAIN and call quantkit_self_test. Define QUANTKIT_PRINT if
 * another function takes the place of printf. */
#define QUANTKIT_PRIVATE
#include "deploy.h"

#if !defined(QUANTKIT_PRINT)
#include <stdio.h>
#define QUANTKIT_PRINT printf
#endif

/* Of a large buffer, only some elements are kept: an even spread, and those behind the answer. */
typedef struct {
    const void *values;       /* `count` of them, and then the one that stands for all others */
    const int32_t *positions; /* NULL if the buffer is whole */
    int32_t count, element_bytes;
    float tolerance; /* for each value of an input, or for an output's root mean square */
} golden_buffer;

#include "golden_sample.h"
#include "reading.c"
#include "test_buffers.c"
#include "test_inputs.c"
#ifdef QUANTKIT_GOLDEN_HAS_ANSWER
#include "test_answer.c"
#endif

/* ---- The stages ---- */

static int check_model(void *const *outputs, int (*run)(void *), void *context) {
    if (!run || !QUANTKIT_GOLDEN_RUNS_MODEL) {
        QUANTKIT_PRINT("model: not run, as %s\n", run ? "this file lacks its input or outputs"
                                                      : "no function was given");
        return 0;
    }
    int status = run(context);
    if (status) {
        QUANTKIT_PRINT("model: DIFFERS, as its function gave %d\n", status);
        return 1;
    }
    for (int i = 0; i < QUANTKIT_NUM_OUTPUTS; i++) {
        const golden_buffer *golden = &golden_outputs[i];
        float squares = 0;
        for (int32_t k = 0; k < golden->count; k++) {
            float error = error_at(&output_forms[i], golden, outputs[i], k);
            squares += error * error;
        }
        if (squares <= golden->tolerance * golden->tolerance * (float)golden->count) continue;
        QUANTKIT_PRINT("model: DIFFERS in output %d. `quantkit compare` can name the cause.\n", i);
        return 1;
    }
    QUANTKIT_PRINT("model: ok%s\n", QUANTKIT_GOLDEN_IS_WEAK ? ", but so is an empty input" : "");
    return 0;
}

int quantkit_self_test(void *const *inputs, void *const *outputs, int (*run)(void *context),
                       void *context) {
    if (!inputs || !outputs) return -1;
    /* An earlier result must not pass. This comes first, since an output may overlap an input. */
    for (int i = 0; i < QUANTKIT_NUM_OUTPUTS; i++) spoil(outputs[i], quantkit_outputs[i].bytes);
    if (check_inputs(inputs)) return QUANTKIT_WRONG_INPUT;
    if (check_model(outputs, run, context)) return QUANTKIT_WRONG_OUTPUT;
#ifdef QUANTKIT_GOLDEN_HAS_ANSWER
    if (check_answer(outputs)) return QUANTKIT_WRONG_ANSWER;
#else
    QUANTKIT_PRINT("answer: not tested, as this export has none\n");
#endif
    return 0;
}

#if !defined(QUANTKIT_NO_MAIN)
int main(void) {
    QUANTKIT_GOLDEN_BUFFERS;
    return quantkit_self_test(inputs, outputs, NULL, NULL);
}
#endif
