// These kernels run Gated DeltaNet's convolution, recurrence and gated norm, which kernels/recurrent.py defines.
// The columns of a head's matrix do not depend on each other, so a task takes a strip of them through every token, and
// the strip stays in the first-level cache. Each sum is made by one thread in one order.
#include "recurrent.h"

#define VECTORS 4
#define STRIP (VECTORS * LANES)
#define EACH _Pragma("GCC unroll 4") for (int v = 0; v < VECTORS; v++)

typedef struct {
    vec at[VECTORS];
} Strip;

// A Term is the outer product of a column of numbers and a strip.
typedef struct {
    const float *down;
    Strip across;
} Term;

INLINE Strip get(const float *from, long columns, float scale) {
    Strip x = {0};
    EACH if (columns > v * LANES) x.at[v] = scale * load(from + v * LANES, columns - v * LANES, 0);
    return x;
}

INLINE void put(float *to, long columns, Strip x) {
    EACH if (columns > v * LANES) store(to + v * LANES, columns - v * LANES, x.at[v]);
}

// Returns a + scale b.
INLINE Strip plus(Strip a, float scale, Strip b) {
    EACH a.at[v] += scale * b.at[v];
    return a;
}

INLINE Strip times(float scale, Strip x) { return plus((Strip){0}, scale, x); }

// Makes one pass down a strip [depth, columns]. With a term, it writes to = decay from + term. For each reader, a
// column of numbers, it gives that column times the strip as it then is. It fetches half a strip from `ahead`.
INLINE void sweep(long depth, long columns, const float *from, float *to, long row, float decay, const Term *term,
                  const int readers, const float *const *reader, Strip *read, const float *ahead) {
    Term added = term ? *term : (Term){0};
    const float *one = reader[0], *other = readers > 1 ? reader[1] : 0;
    Strip by_one = {0}, by_other = {0};
    for (long i = 0; i < depth; i++) {
        Strip x = get(from + i * row, columns, decay);
        if (ahead) fetch(ahead + i * STRIP / 2, STRIP / 2);
        if (term) x = plus(x, added.down[i], added.across);
        by_one = plus(by_one, one[i], x);
        if (readers > 1) by_other = plus(by_other, other[i], x);
        if (term) put(to + i * row, columns, x);
    }
    read[0] = by_one;
    if (readers > 1) read[1] = by_other;
}

// These two sweep a strip that is stored on its own, as [depth, STRIP].
static void recall(long depth, const float *strip, const float *key, Strip *read) {
    sweep(depth, STRIP, strip, 0, STRIP, 1, 0, 1, &key, read, 0);
}

static void forward(long depth, float *strip, float decay, Term term, const float *one, const float *other,
                    Strip *read) {
    sweep(depth, STRIP, strip, strip, STRIP, decay, &term, 2, (const float *[]){one, other}, read, 0);
}

// Writes x, scaled to a length of `length`, and returns the factor that would make that length 1.
INLINE float normalise(const float *x, long dim, float length, float eps, float *to) {
    float scale = 1 / sqrtf(inner(x, x, dim) + eps);
    ALONG(dim) PUT(to, GET(x) * (scale * length));
    return scale;
}

// Returns one of the inputs that `Windows` index: first the `before` rows of `earlier`, and then those of x.
INLINE const float *input_at(long index, const float *earlier, long before, long width, const float *x, long x_row) {
    return index < before ? earlier + index * width : x + (index - before) * x_row;
}

// A convolution takes SPAN channels of a row at a time, in short loops whose steps the processor can overlap.
#define SPAN 256

// Writes the sums of `count` channels from `left`, over the inputs `from`. The weight is [taps, width].
INLINE void convolve(const float *const *from, const float *weight, long taps, long width, long left, long count,
                     float *sums) {
    for (long at = 0; at < count; at += STRIP) {
        Strip sum = {0};
        for (long tap = 0; tap < taps; tap++) {
            Strip x = get(from[tap] + left + at, count - at, 1);
            Strip by = get(weight + tap * width + left + at, count - at, 1);
            EACH sum.at[v] += x.at[v] * by.at[v];
        }
        put(sums + at, STRIP, sum);
    }
}

INLINE void conv_span(const float *const *from, const float *weight, long taps, long width, long left, long count,
                      float *y) {
    float sums[SPAN];
    convolve(from, weight, taps, width, left, count, sums);
    ALONG(count) PUT(y + left, AT(sums + j) / (1 + exp_of(-AT(sums + j))));
}

static void conv_row(const float *const *from, const float *weight, long taps, long width, float *y) {
    for (long left = 0; left < width; left += SPAN)
        if (left + SPAN <= width) conv_span(from, weight, taps, width, left, SPAN, y);
        else conv_span(from, weight, taps, width, left, width - left, y);
}

void segment_conv(long threads, const float *x, long x_row, const float *earlier, long before, const float *weight,
                  long taps, const long *windows, const long *first, long rows, long width, float *y) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > 16384)
    for (long i = 0; i < rows; i++) {
        const float *from[taps];
        for (long tap = 0; tap < taps; tap++)
            from[tap] = input_at(windows[first[i] + tap], earlier, before, width, x, x_row);
        conv_row(from, weight, taps, width, y + i * width);
    }
}

// `to` says where each input's gradient goes, if anywhere. The last is the row's own, and is written, not added to.
INLINE void conv_span_backward(const float *const *from, const float *weight, long taps, long width, long left,
                               long count, const float *y_grad, float *const *to, float *weight_grad) {
    float grads[SPAN];
    convolve(from, weight, taps, width, left, count, grads);
    ALONG(count) {
        vec sum = AT(grads + j), open = 1 / (1 + exp_of(-sum));
        AT(grads + j) = GET(y_grad + left) * open * (1 + sum * (1 - open));
    }
    for (long tap = 0; tap < taps; tap++) {
        const float *input = from[tap] + left, *by = weight + tap * width + left;
        float *own = weight_grad + tap * width + left, *x_grad = to[tap];
        ALONG(count) PUT(own, GET(own) + AT(grads + j) * GET(input));
        if (tap == taps - 1) ALONG(count) PUT(x_grad + left, AT(grads + j) * GET(by));
        else if (x_grad) ALONG(count) PUT(x_grad + left, GET(x_grad + left) + AT(grads + j) * GET(by));
    }
}

// `weight_grad` must be zeros. A row's gradient is first written by the row itself, and then added to by later rows.
void segment_conv_backward(long threads, const float *x, long x_row, const float *earlier, long before,
                           const float *weight, long taps, const long *windows, const long *first, long rows,
                           long width, const float *y_grad, float *x_grad, float *weight_grad) {
    long block = SPAN * ceil_div(width, SPAN * threads);
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > 16384)
    for (long start = 0; start < width; start += block)
        for (long i = 0; i < rows; i++) {
            const float *from[taps], *grad = y_grad + i * width;
            float *to[taps];
            for (long tap = 0; tap < taps; tap++) {
                long index = windows[first[i] + tap];
                from[tap] = input_at(index, earlier, before, width, x, x_row);
                to[tap] = index < before ? 0 : x_grad + (index - before) * width;
            }
            for (long left = start; left < least(start + block, width); left += SPAN) {
                fetch(from[taps - 1] + x_row + left, SPAN), fetch(grad + width + left, SPAN);
                if (left + SPAN <= width)
                    conv_span_backward(from, weight, taps, width, left, SPAN, grad, to, weight_grad);
                else conv_span_backward(from, weight, taps, width, left, width - left, grad, to, weight_grad);
            }
        }
}

// `decay` and `beta` are [heads, rows]. For the backward pass, this fills `units` [2 key_heads, rows, key_dim] with the
// normalised queries and keys, `scales` with their factors, and `errors` [heads, rows, value_dim] with v - k S.
// `scratch` has a strip for each thread and segment.
void delta_scan(long threads, const long *starts, const long *parents, long segments, const float *matrices, long given,
                long key_heads, long heads, long key_dim, long value_dim, const float *decay, const float *beta,
                float *units, float *scales, float *errors, float *scratch, const float *qkv, double eps,
                const long *kept, long kept_count, float *output, float *finals) {
    long rows = starts[segments], width = 2 * key_heads * key_dim + heads * value_dim;
    long strips = ceil_div(value_dim, STRIP), size = key_dim * STRIP, matrix = key_dim * value_dim;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (long t = 0; t < rows; t++)
            for (long head = 0, at = t; head < 2 * key_heads; head++, at += rows)
                scales[at] = normalise(qkv + t * width + head * key_dim, key_dim, length_of(head, key_heads, key_dim),
                                       eps, units + at * key_dim);
        float *ends = scratch + omp_get_thread_num() * segments * size;
#pragma omp for schedule(static)
        for (long task = 0; task < heads * strips; task++) {
            long head = task / strips, left = task % strips * STRIP, columns = value_dim - left;
            const float *q = units + head / (heads / key_heads) * rows * key_dim, *k = q + key_heads * rows * key_dim;
            const float *values = qkv + 2 * key_heads * key_dim + head * value_dim + left;
            for (long s = 0; s < segments; s++) {
                float *strip = ends + s * size;
                if (parents[s] >= given) memcpy(strip, ends + (parents[s] - given) * size, 4 * size);
                else
                    for (long i = 0; i < key_dim; i++)
                        put(strip + i * STRIP, STRIP,
                            get(matrices + (parents[s] * heads + head) * matrix + i * value_dim + left, columns, 1));
                Strip read[2];
                recall(key_dim, strip, k + starts[s] * key_dim, read);
                for (long t = starts[s], at = head * rows + t; t < starts[s + 1]; t++, at++) {
                    float *to = output + (t * heads + head) * value_dim + left;
                    fetch(values + (t + 1) * width, STRIP), fetch(to, STRIP);
                    Strip error = plus(get(values + t * width, columns, 1), -decay[at], read[0]);
                    put(errors + at * value_dim + left, columns, error);
                    Term correction = {k + t * key_dim, times(beta[at], error)};
                    const float *next_key = k + least(t + 1, rows - 1) * key_dim;
                    forward(key_dim, strip, decay[at], correction, next_key, q + t * key_dim, read);
                    put(to, columns, read[1]);
                }
            }
            for (long each = 0; each < kept_count; each++)
                for (long i = 0; i < key_dim; i++)
                    put(finals + (each * heads + head) * matrix + i * value_dim + left, columns,
                        get(ends + (kept[each] - given) * size + i * STRIP, STRIP, 1));
        }
    }
}

// Gives the number of columns in a strip, by which the caller sizes its scratch memory.
void strip_columns(long threads, long *columns) { *columns = STRIP; }

// Recalls the key from a strip of one matrix, and then writes the corrected strip and reads it with the query.
INLINE void step_strip(long depth, long columns, const float *from, float *to, long row, float decay, float beta,
                       const float *q, const float *k, const float *value, float *output, const float *ahead) {
    Strip read;
    sweep(depth, columns, from, 0, row, 1, 0, 1, &k, &read, ahead);
    Term correction = {k, times(beta, plus(get(value, columns, 1), -decay, read))};
    sweep(depth, columns, from, to, row, decay, &correction, 1, &q, &read, ahead + depth * STRIP / 2);
    put(output, columns, read);
}

// Decodes one token of each row. `states` is [rows, 2], the address of its source and of its target, and this layer's
// part of each begins at `offset`. `decay` and `beta` are [rows, heads], and `qkv` is scratch memory like x.
void delta_step(long threads, const float *x, long x_row, const float *weight, long taps, const float *decay,
                const float *beta, float *const *states, long offset, long rows, long key_heads, long heads,
                long key_dim, long value_dim, double eps, float *qkv, float *output) {
    long keys = key_heads * key_dim, width = 2 * keys + heads * value_dim, matrix = key_dim * value_dim;
#pragma omp parallel num_threads(threads) if (rows * heads * matrix > 16384)
    {
#pragma omp for schedule(static)
        for (long i = 0; i < rows; i++) {
            const float *from = states[2 * i] + offset + heads * matrix;
            float *to = states[2 * i + 1] + offset + heads * matrix, *own = qkv + i * width;
            const float *window[taps];
            for (long tap = 0; tap < taps; tap++) window[tap] = tap < taps - 1 ? from + tap * width : x + i * x_row;
            conv_row(window, weight, taps, width, own);
            for (long tap = 1; tap < taps; tap++) memcpy(to + (tap - 1) * width, window[tap], 4 * width);
            for (long head = 0; head < 2 * key_heads; head++, own += key_dim)
                normalise(own, key_dim, length_of(head, key_heads, key_dim), eps, own);
        }
#pragma omp for schedule(static)
        for (long task = 0; task < rows * heads; task++) {
            long i = task / heads, head = task % heads, next = least(task + 1, rows * heads - 1);
            const float *q = qkv + i * width + head / (heads / key_heads) * key_dim;
            const float *value = qkv + i * width + 2 * keys + head * value_dim;
            const float *from = states[2 * i] + offset + head * matrix;
            const float *ahead = states[next / heads * 2] + offset + next % heads * matrix;
            float *to = states[2 * i + 1] + offset + head * matrix, *own = output + task * value_dim;
#define STEP(columns)                                                                                     \
    step_strip(key_dim, columns, from + left, to + left, value_dim, decay[task], beta[task], q, q + keys, \
               value + left, own + left, ahead + left * key_dim)
            for (long left = 0; left < value_dim; left += STRIP)
                if (left + STRIP <= value_dim) STEP(STRIP);
                else STEP(value_dim - left);
        }
    }
}

// Normalises each head of x [rows, heads, dim], and multiplies it by the weight and by the SiLU of its gate.
void gated_norm(long threads, const float *x, const float *gates, long gate_row, const float *weight, long rows,
                long heads, long dim, double eps, float *y) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * heads * dim > 16384)
    for (long line = 0; line < rows * heads; line++) {
        const float *gate = gates + line / heads * gate_row + line % heads * dim;
        float *to = y + line * dim;
        normalise(x + line * dim, dim, sqrtf(dim), eps * dim, to);
        ALONG(dim) PUT(to, GET(to) * GET(weight) * GET(gate) / (1 + exp_of(-GET(gate))));
    }
}

// `weight_grads` is [threads, dim] of zeros, to be summed by the caller.
void gated_norm_backward(long threads, const float *x, const float *gates, long gate_row, const float *weight,
                         long rows, long heads, long dim, double eps, const float *y_grad, float *x_grad,
                         float *gate_grad, float *weight_grads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * heads * dim > 16384)
    for (long line = 0; line < rows * heads; line++) {
        const float *gate = gates + line / heads * gate_row + line % heads * dim;
        float normed[dim], *to = x_grad + line * dim, *own = weight_grads + omp_get_thread_num() * dim;
        float scale = sqrtf(dim) * normalise(x + line * dim, dim, sqrtf(dim), eps * dim, normed);
        vec along = {0};
        ALONG(dim) {
            vec open = 1 / (1 + exp_of(-GET(gate))), grad = GET(y_grad + line * dim) * open;
            PUT(gate_grad + line * dim, grad * GET(normed) * GET(weight) * (1 + GET(gate) * (1 - open)));
            PUT(own, GET(own) + grad * GET(gate) * GET(normed));
            grad *= GET(gate) * GET(weight);
            along += grad * GET(normed);
            PUT(to, grad);
        }
        float pull = sum_of(along) / dim;
        ALONG(dim) PUT(to, (GET(to) - GET(normed) * pull) * scale);
    }
}
