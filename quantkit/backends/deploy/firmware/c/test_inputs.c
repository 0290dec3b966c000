#include "test_buffers.c"

/* ---- From the raw sample to the inputs ---- */
#ifdef QUANTKIT_GOLDEN_HAS_RAW

static int check_input(int input, const char *source, int status, const void *buffer) {
    const golden_buffer *golden = &golden_inputs[input];
    long wrong = 0, first = 0;
    for (int32_t k = 0; k < golden->count; k++) {
        if (error_at(&input_forms[input], golden, buffer, k) <= golden->tolerance) continue;
        if (!wrong++) first = kept_position(golden, k);
    }
    QUANTKIT_PRINT("input %d, from %s: ", input, source);
    if (status) QUANTKIT_PRINT("DIFFERS, as deploy.c refused the sample\n");
    else if (wrong) QUANTKIT_PRINT("DIFFERS in %ld values, first at element %ld\n", wrong, first);
    else QUANTKIT_PRINT("ok\n");
    return status || wrong;
}
#endif
#ifdef QUANTKIT_GOLDEN_HAS_SOUND

static int check_sound(int input, const int16_t *sound, int32_t count, void *buffer) {
    static quantkit_stream stream;
    static int16_t step[QUANTKIT_AUDIO_STEP];
    int status = quantkit_prepare_audio(input, sound, count, buffer, &stream.scratch);
    if (check_input(input, "a clip", status, buffer)) return 1;

    /* Silence comes first, so that the last step ends with the clip. */
    int32_t next = QUANTKIT_AUDIO_CLIP_LENGTH % QUANTKIT_AUDIO_STEP - QUANTKIT_AUDIO_STEP;
    quantkit_stream_start(&stream);
    while (next < QUANTKIT_AUDIO_CLIP_LENGTH) {
        for (int32_t i = 0; i < QUANTKIT_AUDIO_STEP; i++, next++)
            step[i] = next >= 0 && next < count ? sound[next] : 0;
        quantkit_stream_push(&stream, step);
    }
    spoil(buffer, quantkit_inputs[input].bytes);
    return check_input(input, "a stream", quantkit_prepare_stream(input, &stream, buffer), buffer);
}
#endif

static int check_inputs(void *const *inputs) {
    for (int i = 0; i < QUANTKIT_NUM_INPUTS; i++) {
        spoil(inputs[i], quantkit_inputs[i].bytes);
#ifdef QUANTKIT_GOLDEN_HAS_IMAGES
        if (golden_images[i].pixels) {
            int status = quantkit_prepare_image(i, &golden_images[i], inputs[i], NULL);
            if (check_input(i, "an image", status, inputs[i])) return 1;
            continue;
        }
#endif
#ifdef QUANTKIT_GOLDEN_HAS_SOUND
        if (golden_sounds[i]) {
            if (check_sound(i, golden_sounds[i], golden_sound_lengths[i], inputs[i])) return 1;
            continue;
        }
#endif
        fill(&input_forms[i], &golden_inputs[i], inputs[i]);
        QUANTKIT_PRINT("input %d: not tested, as it has no raw sample\n", i);
    }
    return 0;
}
