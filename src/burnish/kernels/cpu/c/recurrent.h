// This header holds what the kernels of Gated DeltaNet share.
#pragma once
#include "vector.h"

#define ALONG(width) for (long j = 0, n; (n = (width) - j) > 0; j += LANES)
#define GET(pointer) load((pointer) + j, n, 0)
#define PUT(pointer, x) store((pointer) + j, n, x)

INLINE float inner(const float *a, const float *b, long count) {
    vec sum = {0};
    ALONG(count) sum += GET(a) * GET(b);
    return sum_of(sum);
}

// Rows of activations lie too far apart for the processor to foresee them.
INLINE void fetch(const float *from, long count) {
#pragma GCC unroll 4
    for (long j = 0; j < count; j += 16) __builtin_prefetch(from + j, 0, 2);
}

// Returns the length that a query or a key is given. The queries' heads come first.
INLINE float length_of(long head, long key_heads, long key_dim) { return head < key_heads ? 1 / sqrtf(key_dim) : 1; }
