#include "audio.c"

/* ---- The same, frame by frame ---- */

#define STEP QUANTKIT_AUDIO_STEP
#define HISTORY QUANTKIT_AUDIO_HISTORY

static clip_view latest_clip(const quantkit_stream *stream) {
    return (clip_view){
        .samples = stream->history,
        .first = CLIP_LENGTH - HISTORY,
        .count = HISTORY,
        .oldest = stream->oldest_sample,
        .stream = stream,
    };
}
#ifdef QUANTKIT_AUDIO_NORMALIZE_IS_MAXIMUM

/* A clip has whole steps, and before them the end of one more. So each step keeps two peaks. */
#define WHOLE_STEPS (CLIP_LENGTH / STEP)
#define STEP_END (CLIP_LENGTH % STEP)

static void push_peaks(quantkit_stream *stream, const int16_t *samples) {
    int16_t *peaks = stream->peaks[stream->oldest_peak];
    peaks[0] = peak_of(samples, STEP);
    peaks[1] = peak_of(samples + STEP - STEP_END, STEP_END);
    stream->oldest_peak = (stream->oldest_peak + 1) % (WHOLE_STEPS + 1);
}

static int16_t latest_peak(const quantkit_stream *stream) {
    int16_t highest = 0;
    for (int32_t i = 0; i <= WHOLE_STEPS; i++) {
        int16_t peak = stream->peaks[i][i == stream->oldest_peak];
        if (peak > highest) highest = peak;
    }
    return highest;
}
#endif
#ifdef QUANTKIT_USES_FRAMES

static void push_frame(quantkit_stream *stream) {
    clip_view clip = latest_clip(stream);
    int32_t frame = FRAME_COUNT - 1;
    while (frame > 0 && !is_inner(frame)) frame--;
    stream->oldest_frame = (stream->oldest_frame + 1) % FRAME_COUNT;
    float *bands = stream->bands[(stream->oldest_frame + frame) % FRAME_COUNT];
    transform_frame(&clip, frame, &stream->scratch, bands);
}
#endif

void quantkit_stream_start(quantkit_stream *stream) {
    for (size_t i = 0; i < sizeof *stream; i++) ((unsigned char *)stream)[i] = 0;
}

void quantkit_stream_push(quantkit_stream *stream, const int16_t *samples) {
    for (int32_t i = 0; i < STEP; i++) {
        stream->history[stream->oldest_sample] = samples[i];
        if (++stream->oldest_sample == HISTORY) stream->oldest_sample = 0;
    }
#ifdef QUANTKIT_AUDIO_NORMALIZE_IS_MAXIMUM
    push_peaks(stream, samples);
#endif
#ifdef QUANTKIT_USES_FRAMES
    push_frame(stream);
#endif
}

int quantkit_prepare_stream(int input, quantkit_stream *stream, void *buffer) {
    if (!stream) return -1;
    clip_view clip = latest_clip(stream);
#ifdef QUANTKIT_AUDIO_NORMALIZE_IS_MAXIMUM
    clip.peak = latest_peak(stream);
#endif
    return prepare_clip(input, &clip, buffer, &stream->scratch);
}
