// This kernel runs AdamW on moments that are packed into 16 bits. kernels/packed_adam.py describes their format.
#include "vector.h"

enum { SQUARE_SHIFT = 20, LOWEST_SQUARE = (127 - 108) << 3, SQUARE_LEVELS = 1024 };
enum { RATIO_SHIFT = 21, LOWEST_RATIO = (127 - 3) << 2, RATIO_LEVELS = 32 };
#define MOST_GRADIENT 512.f

INLINE vec root_of(vec x) {
    float lanes[LANES];
    AT(lanes) = x;
#pragma omp simd simdlen(LANES)
    for (int i = 0; i < LANES; i++) lanes[i] = sqrtf(lanes[i]);
    return AT(lanes);
}

INLINE pairs mixed(pairs bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
}

INLINE vec value_of(pairs level, int lowest, int shift) { return (vec)((level + lowest) << shift); }

INLINE pairs level_of(vec value, pairs noise, int lowest, int shift, int levels) {
    ivec level = (ivec)(((pairs)value + noise) >> shift) - lowest;
    return (pairs)(((level & (level > 0)) | (level >= levels)) & (levels - 1));
}

void packed_adamw(long threads, float *weights, const float *grads, short *moments, long rows, long width, long first,
                  long stride, double grad_scale, double keep, double rate, double fresh1, double beta2, double fresh2,
                  double spread, double eps) {
    pairs lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    const float scale = grad_scale, kept = keep, step = rate, new1 = fresh1, old2 = beta2, new2 = fresh2;
    const float widen = spread, floor = eps;
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > 16384)
    for (long i = 0; i < rows; i++)
        for (long j = 0, n; (n = width - j) > 0; j += LANES) {
            long at = i * width + j;
            pairs upper = (pairs)load_bf16(moments + at, n), codes = upper >> 16;
            vec square = value_of(codes & (SQUARE_LEVELS - 1), LOWEST_SQUARE, SQUARE_SHIFT);
            vec lifted = value_of(codes >> 10 & (RATIO_LEVELS - 1), LOWEST_RATIO, RATIO_SHIFT);
            vec size = choose(lifted < .25f, lifted - .125f, lifted * .5f) * root_of(square);
            vec mean = (vec)((pairs)size | (upper & 0x80000000)), grad = load(grads + at, n, 0) * scale;

            grad = -larger(-larger(grad, splat(-MOST_GRADIENT)), splat(-MOST_GRADIENT));
            mean += (grad - mean) * new1;
            square = square * old2 + grad * grad * new2;
            store(weights + at, n, load(weights + at, n, 0) * kept - mean * step / (root_of(square) * widen + floor));

            pairs noise = mixed(lanes + (unsigned)(first + i * stride + j));
            pairs low = level_of(square, noise >> 12, LOWEST_SQUARE, SQUARE_SHIFT, SQUARE_LEVELS);
            vec ratio = (vec)((pairs)mean & 0x7fffffff) / root_of(value_of(low, LOWEST_SQUARE, SQUARE_SHIFT));
            lifted = larger(ratio + .125f, ratio * 2);
            pairs high = level_of(lifted, (noise & 0xfff) << 9 | 256, LOWEST_RATIO, RATIO_SHIFT, RATIO_LEVELS);
            halves packed = __builtin_convertvector((pairs)mean >> 31 << 15 | high << 10 | low, halves);
            if (n >= LANES) *(halves *)(moments + at) = packed;
            else memcpy(moments + at, &packed, 2 * n);
        }
}
