#include "clip.c"
#include "fft.c"

/* ---- The energy of a frame in each band ----
 * The gain comes later, so that a stream can keep these while the clip's peak changes. */

#define FRAME_LENGTH QUANTKIT_AUDIO_FRAME_LENGTH
#define FRAME_COUNT QUANTKIT_AUDIO_FRAME_COUNT
#define BANDS QUANTKIT_AUDIO_BANDS

static int32_t frame_start(int32_t frame) {
#ifdef QUANTKIT_AUDIO_PADDING_IS_NONE
    return frame * QUANTKIT_AUDIO_HOP_LENGTH;
#else
    return frame * QUANTKIT_AUDIO_HOP_LENGTH - FRAME_LENGTH / 2;
#endif
}

/* Return whether the frame reaches into no padding. Such a frame moves along with a stream. */
static int is_inner(int32_t frame) {
    return frame_start(frame) >= 0 && frame_start(frame) + FRAME_LENGTH <= CLIP_LENGTH;
}

static void read_frame(const clip_view *clip, int32_t start, pair *values) {
    quantkit_real mean = 0;
#ifdef QUANTKIT_USES_REMOVE_DC
    int32_t total = 0;
    for (int32_t i = 0; i < FRAME_LENGTH; i++) total += sample_at(clip, start + i);
    mean = (quantkit_real)total / FRAME_LENGTH;
#endif
    quantkit_real previous = (quantkit_real)sample_at(clip, start) - mean;
    for (int32_t i = 0; i < FFT_LENGTH; i++) values[i][0] = values[i][1] = 0;
    for (int32_t i = 0; i < FRAME_LENGTH; i++) {
        quantkit_real sample = (quantkit_real)sample_at(clip, start + i) - mean;
        values[i][0] = (sample - preemphasis[0] * previous) * frame_window[i];
        previous = sample;
    }
}

static float energy_of(const quantkit_real *bin) {
    float square = (float)(bin[0] * bin[0] + bin[1] * bin[1]);
    return QUANTKIT_AUDIO_POWER == 1 ? sqrtf(square) : square;
}

static void transform_frame(const clip_view *clip, int32_t frame, quantkit_audio_scratch *scratch,
                            float *bands) {
    read_frame(clip, frame_start(frame), scratch->fft[0]);
    pair *bins = fft(scratch->fft[0], scratch->fft[1]);
    for (int32_t band = 0; band < BANDS; band++) {
#ifdef QUANTKIT_USES_MEL
        const mel_band *mel = &mel_bands[band];
        bands[band] = 0;
        for (int32_t i = 0; i < mel->bins; i++)
            bands[band] += energy_of(bins[mel->first_bin + i]) * mel_weights[mel->first_weight + i];
#else
        bands[band] = energy_of(bins[band]);
#endif
    }
}
