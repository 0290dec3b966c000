/* ---- A clip of 16-bit samples ---- */

#define CLIP_LENGTH QUANTKIT_AUDIO_CLIP_LENGTH

/* `count` of the clip's samples, from `first` on, are in a ring that starts at `oldest`. */
typedef struct {
    const int16_t *samples;
    int32_t first, count, oldest;
    int16_t peak; /* by which the samples are divided, if it is above 0 */
    const quantkit_stream *stream; /* that has transformed its frames already, or NULL */
} clip_view;

static int32_t sample_at(const clip_view *clip, int32_t position) {
#ifdef QUANTKIT_AUDIO_PADDING_IS_REFLECT
    if (position < 0 || position >= CLIP_LENGTH) {
        int32_t period = CLIP_LENGTH > 1 ? 2 * (CLIP_LENGTH - 1) : 1;
        position = (position < 0 ? -position : position) % period;
        if (position >= CLIP_LENGTH) position = period - position;
    }
#endif
    position -= clip->first;
    if (position < 0 || position >= clip->count) return 0;
    position += clip->oldest;
    return clip->samples[position < clip->count ? position : position - clip->count];
}

static float gain_of(const clip_view *clip) {
    return QUANTKIT_AUDIO_GAIN / (clip->peak > 0 ? (float)clip->peak : 32768.0f);
}
#ifdef QUANTKIT_AUDIO_NORMALIZE_IS_MAXIMUM

static int16_t peak_of(const int16_t *samples, int32_t count) {
    int16_t peak = 0;
    for (int32_t i = 0; i < count; i++)
        if (samples[i] > peak) peak = samples[i];
    return peak;
}
#endif
