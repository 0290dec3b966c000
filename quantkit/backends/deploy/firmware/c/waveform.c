#include "clip.c"
#include "layout.c"
#include "writing.c"

/* ---- From a clip's samples to the input ---- */

static void write_clip(const clip_view *clip, const buffer_form *form, void *buffer,
                       quantkit_audio_scratch *scratch) {
    static const float mean[] = QUANTKIT_AUDIO_MEAN, std[] = QUANTKIT_AUDIO_STD;
    float gain = gain_of(clip);
    (void)scratch;
    for (int32_t i = 0; i < CLIP_LENGTH; i++) {
        float value = ((float)sample_at(clip, i) * gain - mean[0]) / std[0];
        write_value(form, buffer, buffer_position(form, i), value);
    }
}
