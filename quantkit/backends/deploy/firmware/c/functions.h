/* The functions of deploy.c. None allocates memory or keeps a state of its own. Each gives -1 for
 * a bad argument. `input` and `output` are indices, and `buffer` is that port's, on the device.
 * `outputs` has a pointer to each output's buffer. */
#if defined(__cplusplus)
extern "C" {
#endif
#ifdef QUANTKIT_HAS_IMAGES

enum { QUANTKIT_RGB, QUANTKIT_BGR, QUANTKIT_GREY, QUANTKIT_RGBA, QUANTKIT_BGRA };

typedef struct {
    const uint8_t *pixels; /* the top row */
    int32_t width, height; /* from 1 to 65535 */
    int32_t stride;        /* the bytes from one row to the next; negative if the rows go upwards */
    int format;
} quantkit_image;
#endif
#ifdef QUANTKIT_HAS_PLACEMENT

/* Where a resized image lies on the input. A crop has a negative `left` or `top`. */
typedef struct {
    int32_t image_width, image_height;
    int32_t left, top, width, height;
} quantkit_placement;
#endif
#ifdef QUANTKIT_HAS_IMAGES

#define quantkit_prepare_image QUANTKIT_SYMBOL(prepare_image)
/* Resize, normalize and quantize an image, and note its placement unless that is NULL. */
int quantkit_prepare_image(int input, const quantkit_image *image, void *buffer,
                           quantkit_placement *placement);

#define quantkit_place QUANTKIT_SYMBOL(place)
/* Give only the placement, for a firmware that resizes in hardware. */
int quantkit_place(int input, int32_t width, int32_t height, quantkit_placement *placement);
#endif
#ifdef QUANTKIT_HAS_AUDIO

#ifdef QUANTKIT_USES_DOUBLES
/* This input has finer steps than a quiet band keeps in an FFT of floats. */
typedef double quantkit_real;
#else
typedef float quantkit_real;
#endif

#define quantkit_audio_scratch QUANTKIT_SYMBOL(audio_scratch)
typedef struct {
#ifdef QUANTKIT_USES_FRAMES
    quantkit_real fft[2][QUANTKIT_AUDIO_FFT_LENGTH][2];
    float bands[QUANTKIT_AUDIO_BANDS];
#else
    char unused;
#endif
} quantkit_audio_scratch;

#define quantkit_stream QUANTKIT_SYMBOL(stream)
/* The latest clip of an endless sound. Its fields are private. */
typedef struct {
    quantkit_audio_scratch scratch;
    int16_t history[QUANTKIT_AUDIO_HISTORY];
    int32_t oldest_sample;
#ifdef QUANTKIT_USES_FRAMES
    float bands[QUANTKIT_AUDIO_FRAME_COUNT][QUANTKIT_AUDIO_BANDS];
    int32_t oldest_frame;
#endif
#ifdef QUANTKIT_AUDIO_NORMALIZE_IS_MAXIMUM
    int16_t peaks[QUANTKIT_AUDIO_CLIP_LENGTH / QUANTKIT_AUDIO_STEP + 1][2];
    int32_t oldest_peak;
#endif
} quantkit_stream;

#define quantkit_prepare_audio QUANTKIT_SYMBOL(prepare_audio)
/* Make the input of one clip. Zeros fill it up to QUANTKIT_AUDIO_CLIP_LENGTH samples. */
int quantkit_prepare_audio(int input, const int16_t *samples, int32_t count, void *buffer,
                           quantkit_audio_scratch *scratch);

#define quantkit_stream_start QUANTKIT_SYMBOL(stream_start)
/* Start with silence. */
void quantkit_stream_start(quantkit_stream *stream);

#define quantkit_stream_push QUANTKIT_SYMBOL(stream_push)
/* Add QUANTKIT_AUDIO_STEP new samples, and transform the one frame that they complete. */
void quantkit_stream_push(quantkit_stream *stream, const int16_t *samples);

#define quantkit_prepare_stream QUANTKIT_SYMBOL(prepare_stream)
/* Make the input that quantkit_prepare_audio would make of the latest clip. */
int quantkit_prepare_stream(int input, quantkit_stream *stream, void *buffer);
#endif
#ifdef QUANTKIT_HAS_INPUT_VALUES

#define quantkit_prepare_values QUANTKIT_SYMBOL(prepare_values)
/* Quantize and lay out a tensor that has the float model's shape. */
int quantkit_prepare_values(int input, const float *values, void *buffer);
#endif
#ifdef QUANTKIT_HAS_OUTPUT_VALUES

#define quantkit_read_values QUANTKIT_SYMBOL(read_values)
/* Dequantize an output into the float model's shape. */
int quantkit_read_values(int output, const void *buffer, float *values);
#endif
#ifdef QUANTKIT_READS_DECODE_FILE

/* In this export, `outputs` are those of decode.onnx, in the order of `output_shapes`. */
#endif
#ifdef QUANTKIT_HAS_CLASSES

typedef struct {
    int32_t class_id;
    float score;
} quantkit_class;

#define quantkit_top_classes QUANTKIT_SYMBOL(top_classes)
/* Write the best classes, best first, and return their number. */
int quantkit_top_classes(const void *const *outputs, quantkit_class *best, int capacity);
#endif
#ifdef QUANTKIT_HAS_CTC

#define quantkit_read_classes QUANTKIT_SYMBOL(read_classes)
/* Write the classes without repeats and blanks. Return their number, even if not all fit. */
int quantkit_read_classes(const void *const *outputs, int32_t *classes, int capacity);
#ifdef QUANTKIT_NUM_CLASS_NAMES

#define quantkit_read_text QUANTKIT_SYMBOL(read_text)
/* Write whole characters of UTF-8 and a zero. Like snprintf, return the whole text's length. */
int quantkit_read_text(const void *const *outputs, char *text, int size);
#endif
#endif
#ifdef QUANTKIT_HAS_BOXES

#define quantkit_box QUANTKIT_SYMBOL(box)
typedef struct {
    float left, top, right, bottom;
    float score;
    int32_t class_id;
#ifdef QUANTKIT_ANGLE_FORMAT
    float angle;         /* in radians, by which the box above turns from the x to the y axis */
    float corners[4][2]; /* of the turned box. They are right in a stretched image too. */
#endif
#ifdef QUANTKIT_KEYPOINT_FORMAT
    float keypoints[QUANTKIT_NUM_KEYPOINTS][3]; /* x, y and the score, or 1 if there is none */
#endif
#ifdef QUANTKIT_NUM_MASK_COEFFICIENTS
    float mask_coefficients[QUANTKIT_NUM_MASK_COEFFICIENTS];
#endif
} quantkit_box;

#define quantkit_find_boxes QUANTKIT_SYMBOL(find_boxes)
/* Write the best boxes that reach the threshold, best first, and return their number. They are in
 * pixels of the image, or of the input if `placement` is NULL. */
int quantkit_find_boxes(const void *const *outputs, const quantkit_placement *placement,
                        float threshold, quantkit_box *boxes, int capacity);
#endif

#define quantkit_self_test QUANTKIT_SYMBOL(self_test)
/* In self_test.c. `run` runs the model from these inputs to these outputs, and gives 0 if it could.
 * It may be NULL. The result is 0, or the first stage that differs. */
enum { QUANTKIT_WRONG_INPUT = 1, QUANTKIT_WRONG_OUTPUT, QUANTKIT_WRONG_ANSWER };
int quantkit_self_test(void *const *inputs, void *const *outputs, int (*run)(void *context),
                       void *context);

#if defined(__cplusplus)
}
#endif
