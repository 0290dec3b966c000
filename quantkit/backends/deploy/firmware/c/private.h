enum {
    TYPE_BOOL, TYPE_INT8, TYPE_UINT8, TYPE_INT16, TYPE_UINT16, TYPE_INT32, TYPE_UINT32, TYPE_INT64,
    TYPE_UINT64, TYPE_FLOAT16, TYPE_FLOAT32, TYPE_FLOAT64
};

/* An axis of the float model's tensor. In the buffer, its elements lie in blocks. */
typedef struct {
    int32_t size, step, block, block_step;
} axis_form;

typedef struct {
    int index; /* among the inputs or the outputs */
    int type;
    float scale;
    int32_t zero_point;
    int32_t values, elements; /* without and with padding */
    int rank;
    axis_form axes[QUANTKIT_MAX_AXES];
} buffer_form;
#ifdef QUANTKIT_HAS_IMAGES

enum { RESIZE_STRETCH, RESIZE_LETTERBOX, RESIZE_LETTERBOX_TOP_LEFT, RESIZE_PAD_RIGHT,
       RESIZE_CENTER_CROP };
enum { FILTER_BILINEAR, FILTER_BICUBIC, FILTER_NEAREST, FILTER_OPENCV };

typedef struct {
    int input;
    int32_t width, height, channels, batch;
    int32_t x_step, y_step, channel_step, batch_step; /* in elements of the buffer */
    int is_bgr, resize, filter;
    int32_t resize_short, pad_value;
    float mean[4], std[4];
} image_form;
#endif
#ifdef QUANTKIT_USES_MEL

/* The FFT's bins under one triangle, and where their weights start. */
typedef struct {
    int32_t first_bin, bins, first_weight;
} mel_band;
#endif
