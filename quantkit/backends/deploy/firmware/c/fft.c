/* ---- Stockham's FFT, of any length ----
 * The pair k of fft_turns is exp(-2 pi i k / length). Each pass splits `parts` interleaved
 * transforms of `size` values into `radix` times as many. */

#define FFT_LENGTH QUANTKIT_AUDIO_FFT_LENGTH

typedef quantkit_real pair[2]; /* a real and an imaginary part */

static void split_in_two(pair *from, pair *to, int32_t size, int32_t parts) {
    for (int32_t k = 0; k < size / 2; k++) {
        const quantkit_real *turn = &fft_turns[2 * k * parts];
        for (int32_t part = 0; part < parts; part++) {
            const quantkit_real *a = from[k * parts + part];
            const quantkit_real *b = from[k * parts + part + FFT_LENGTH / 2];
            quantkit_real *sum = to[2 * k * parts + part];
            quantkit_real *difference = to[(2 * k + 1) * parts + part];
            quantkit_real real = a[0] - b[0], imaginary = a[1] - b[1];
            sum[0] = a[0] + b[0];
            sum[1] = a[1] + b[1];
            difference[0] = real * turn[0] - imaginary * turn[1];
            difference[1] = real * turn[1] + imaginary * turn[0];
        }
    }
}
#ifdef QUANTKIT_USES_ODD_RADIX

static void split_in_many(pair *from, pair *to, int32_t size, int32_t parts, int32_t radix) {
    for (int32_t result = 0; result < FFT_LENGTH; result++) {
        int32_t part = result % parts, branch = result / parts % radix, k = result / parts / radix;
        quantkit_real real = 0, imaginary = 0;
        for (int32_t i = k; i < size; i += size / radix) {
            const quantkit_real *a = from[i * parts + part];
            const quantkit_real *turn = &fft_turns[2 * (branch * i % size) * parts];
            real += a[0] * turn[0] - a[1] * turn[1];
            imaginary += a[0] * turn[1] + a[1] * turn[0];
        }
        to[result][0] = real;
        to[result][1] = imaginary;
    }
}
#endif

/* Transform `values`, and return the one of the two arrays that holds the result. */
static pair *fft(pair *values, pair *spare) {
    for (int32_t size = FFT_LENGTH, radix = 2; size > 1; size /= radix) {
        pair *result = spare;
#ifdef QUANTKIT_USES_ODD_RADIX
        while (size % radix) radix++;
        if (radix > 2) split_in_many(values, result, size, FFT_LENGTH / size, radix);
#endif
        if (radix == 2) split_in_two(values, result, size, FFT_LENGTH / size);
        spare = values;
        values = result;
    }
    return values;
}
