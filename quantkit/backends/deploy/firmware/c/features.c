#include "layout.c"
#include "spectrum.c"
#include "writing.c"

/* ---- From a clip's frames to the input ---- */

#define VALUES_PER_FRAME QUANTKIT_AUDIO_VALUES_PER_FRAME

static float compressed(float energy) {
#ifdef QUANTKIT_AUDIO_LOG_IS_NONE
    return energy;
#else
    energy += QUANTKIT_AUDIO_LOG_OFFSET;
    if (energy < QUANTKIT_AUDIO_LOG_FLOOR) energy = QUANTKIT_AUDIO_LOG_FLOOR;
#ifdef QUANTKIT_AUDIO_LOG_IS_LOG10
    return log10f(energy);
#else
    return logf(energy);
#endif
#endif
}

/* Leave the frame's bands in the scratch, after the logarithm, and at least `lowest`. */
static void find_bands(const clip_view *clip, int32_t frame, float lowest,
                       quantkit_audio_scratch *scratch) {
    const float *energies = scratch->bands;
    float gain = QUANTKIT_AUDIO_POWER == 1 ? gain_of(clip) : gain_of(clip) * gain_of(clip);
    if (clip->stream && is_inner(frame))
        energies = clip->stream->bands[(clip->stream->oldest_frame + frame) % FRAME_COUNT];
    else
        transform_frame(clip, frame, scratch, scratch->bands);
    for (int32_t band = 0; band < BANDS; band++) {
        float value = compressed(energies[band] * gain);
        scratch->bands[band] = value > lowest ? value : lowest;
    }
}
#ifdef QUANTKIT_USES_DYNAMIC_RANGE

/* This transforms a whole clip once more, which saves the memory for all its frames. */
static float highest_band(const clip_view *clip, quantkit_audio_scratch *scratch) {
    float highest = -INFINITY;
    for (int32_t frame = 0; frame < FRAME_COUNT; frame++) {
        find_bands(clip, frame, -INFINITY, scratch);
        for (int32_t band = 0; band < BANDS; band++)
            if (scratch->bands[band] > highest) highest = scratch->bands[band];
    }
    return highest;
}
#endif
#ifdef QUANTKIT_AUDIO_KIND_IS_MFCC

/* dct_cosines[n] is sqrt(2 / BANDS) cos(pi n / (2 BANDS)), for one period. */
static float coefficient(const float *bands, int32_t k) {
    float sum = 0;
    for (int32_t band = 0; band < BANDS; band++)
        sum += bands[band] * dct_cosines[k * (2 * band + 1) % (4 * BANDS)];
#ifdef QUANTKIT_AUDIO_DCT_IS_ORTHONORMAL
    if (k == 0) sum *= 0.70710678f;
#endif
    return sum;
}
#endif

static void write_clip(const clip_view *clip, const buffer_form *form, void *buffer,
                       quantkit_audio_scratch *scratch) {
    static const float mean[] = QUANTKIT_AUDIO_MEAN, std[] = QUANTKIT_AUDIO_STD;
#ifdef QUANTKIT_USES_DYNAMIC_RANGE
    float lowest = highest_band(clip, scratch) - QUANTKIT_AUDIO_DYNAMIC_RANGE;
#else
    float lowest = -INFINITY;
#endif
    for (int32_t frame = 0; frame < FRAME_COUNT; frame++) {
        find_bands(clip, frame, lowest, scratch);
        for (int32_t i = 0; i < VALUES_PER_FRAME; i++) {
#ifdef QUANTKIT_AUDIO_KIND_IS_MFCC
            float value = coefficient(scratch->bands, i);
#else
            float value = scratch->bands[i];
#endif
#ifdef QUANTKIT_AUDIO_ORDER_IS_FRAMES_LAST
            int32_t element = i * FRAME_COUNT + frame;
#else
            int32_t element = frame * VALUES_PER_FRAME + i;
#endif
            value -= mean[i % QUANTKIT_AUDIO_MEAN_LENGTH];
            value /= std[i % QUANTKIT_AUDIO_STD_LENGTH];
            write_value(form, buffer, buffer_position(form, element), value);
        }
    }
}
