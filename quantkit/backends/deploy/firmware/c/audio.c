#ifdef QUANTKIT_USES_FRAMES
#include "features.c"
#else
#include "waveform.c"
#endif

/* ---- From a whole clip to the input ---- */

static int prepare_clip(int input, const clip_view *clip, void *buffer,
                        quantkit_audio_scratch *scratch) {
    static const int audio_inputs[] = QUANTKIT_AUDIO_INPUTS;
    for (int i = 0; i < QUANTKIT_AUDIO_INPUTS_LENGTH; i++) {
        if (audio_inputs[i] != input || !buffer) continue;
        clear_padding(&input_forms[input], buffer);
        write_clip(clip, &input_forms[input], buffer, scratch);
        return 0;
    }
    return -1;
}

int quantkit_prepare_audio(int input, const int16_t *samples, int32_t count, void *buffer,
                           quantkit_audio_scratch *scratch) {
    clip_view clip = {.samples = samples, .count = count};
    if (!samples || count < 0 || count > CLIP_LENGTH || !scratch) return -1;
#ifdef QUANTKIT_AUDIO_NORMALIZE_IS_MAXIMUM
    clip.peak = peak_of(samples, count);
#endif
    return prepare_clip(input, &clip, buffer, scratch);
}
