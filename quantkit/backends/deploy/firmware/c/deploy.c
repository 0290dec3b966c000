/* What comes before and after the model, in C99. deploy.h declares the functions.
 * Written by quantkit, with only the steps that this model needs. */
#define QUANTKIT_PRIVATE
#include "deploy.h"
#ifdef QUANTKIT_HAS_IMAGES
#include "image.c"
#endif
#ifdef QUANTKIT_HAS_AUDIO
#include "audio_stream.c"
#endif
#ifdef QUANTKIT_HAS_INPUT_VALUES
#include "input_values.c"
#endif
#ifdef QUANTKIT_HAS_OUTPUT_VALUES
#include "output_values.c"
#endif
#ifdef QUANTKIT_HAS_CLASSES
#include "classes.c"
#endif
#ifdef QUANTKIT_HAS_CTC
#include "ctc.c"
#endif
#ifdef QUANTKIT_HAS_BOXES
#include "boxes.c"
#endif
