// These kernels run Gated DeltaNet's convolution, recurrence and gated norm, which kernels/recurrent.py defines.
// The columns of a head's matrix do not depend on each other, so a task takes a strip of them through every token, and
// the strip stays in the first-level cache. Each sum is made by one thread in one order.
#include "vector.h"

#define VECTORS 4
#define STRIP (VECTORS * LANES)
#define EACH _Pragma("GCC unroll 4") for (int v = 0; v < VECTORS; v++)
#define ALONG(width) for (long j = 0, n; (n = (width) - j) > 0; j += LANES)
#define GET(pointer) load((pointer) + j, n, 0)
#define PUT(pointer, x) store((pointer) + j, n, x)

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

INLINE float dot(Strip a, Strip b) {
    vec sum = {0};
    EACH sum += a.at[v] * b.at[v];
    return sum_of(sum);
}

INLINE float inner(const float *a, const float *b, long count) {
    vec sum = {0};
    ALONG(count) sum += GET(a) * GET(b);
    return sum_of(sum);
}

// Rows of activations lie too far apart for the processor to foresee them.
INLINE void fetch(const float *from, long count) {
    for (long j = 0; j < count; j += 16) __builtin_prefetch(from + j, 0, 2);
}

// Makes one pass down a strip [depth, columns]. With any terms, it writes to = decay from + terms. For each reader, a
// column of numbers, it gives that column times the strip as it is after the first term.
// With `ahead`, it fetches as much memory as it passes.
INLINE void sweep(long depth, long columns, const float *from, float *to, long row, float decay, const int terms,
                  const Term *term, const int readers, const float *const *reader, Strip *read, const float *ahead) {
    Term first = terms > 0 ? term[0] : (Term){0}, second = terms > 1 ? term[1] : (Term){0};
    const float *one = readers > 0 ? reader[0] : 0, *other = readers > 1 ? reader[1] : 0;
    Strip by_one = {0}, by_other = {0};
    for (long i = 0; i < depth; i++) {
        Strip x = get(from + i * row, columns, decay);
        if (ahead) fetch(ahead + i * STRIP, STRIP);
        if (terms > 0) x = plus(x, first.down[i], first.across);
        if (readers > 0) by_one = plus(by_one, one[i], x);
        if (readers > 1) by_other = plus(by_other, other[i], x);
        if (terms > 1) x = plus(x, second.down[i], second.across);
        if (terms > 0) put(to + i * row, columns, x);
    }
    if (readers > 0) read[0] = by_one;
    if (readers > 1) read[1] = by_other;
}

// These three sweep a strip that is stored on its own, as [depth, STRIP].
static void recall(long depth, const float *strip, const float *one, const float *other, Strip *read) {
    sweep(depth, STRIP, strip, 0, STRIP, 1, 0, 0, 2, (const float *[]){one, other}, read, 0);
}

static void forward(long depth, float *strip, float decay, Term term, const float *one, const float *other,
                    Strip *read) {
    sweep(depth, STRIP, strip, strip, STRIP, decay, 1, &term, 2, (const float *[]){one, other}, read, 0);
}

static Strip backward(long depth, float *strip, float decay, Term first, Term second, const float *reader) {
    Strip read;
    sweep(depth, STRIP, strip, strip, STRIP, decay, 2, (Term[]){first, second}, 1, &reader, &read, 0);
    return read;
}

// Ends the backward pass of a segment: adds the gradient of the state that it began with to its parent's.
static void hand_back(long depth, const float *strip, float decay, Term term, float *parent) {
    for (long i = 0; i < depth; i++) {
        Strip sum = plus(get(parent + i * STRIP, STRIP, 1), 1, get(strip + i * STRIP, STRIP, decay));
        put(parent + i * STRIP, STRIP, plus(sum, term.down[i], term.across));
    }
}

// Writes x, scaled to a length of `length`, and returns the factor that would make that length 1.
INLINE float normalise(const float *x, long dim, float length, float eps, float *to) {
    float scale = 1 / sqrtf(inner(x, x, dim) + eps);
    ALONG(dim) PUT(to, GET(x) * (scale * length));
    return scale;
}

// Returns the length that a query or a key is given. The queries' heads come first.
INLINE float length_of(long head, long key_heads, long key_dim) { return head < key_heads ? 1 / sqrtf(key_dim) : 1; }

// Returns one of the inputs that `Windows` index: first the `before` rows of `earlier`, and then those of x.
INLINE const float *input_at(long index, const float *earlier, long before, long width, const float *x, long x_row) {
    return index < before ? earlier + index * width : x + (index - before) * x_row;
}

// The weight is [taps, width].
void segment_conv(long threads, const float *x, long x_row, const float *earlier, long before, const float *weight,
                  long taps, const long *windows, const long *first, long rows, long width, float *y) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > 16384)
    for (long i = 0; i < rows; i++) {
        const float *from[taps];
        for (long tap = 0; tap < taps; tap++)
            from[tap] = input_at(windows[first[i] + tap], earlier, before, width, x, x_row);
        ALONG(width) {
            vec sum = {0};
            for (long tap = 0; tap < taps; tap++) sum += GET(from[tap]) * GET(weight + tap * width);
            PUT(y + i * width, sum / (1 + exp_of(-sum)));
        }
    }
}

// `weight_grad` must be zeros. A row's gradient is first written by the row itself, and then added to by later rows.
void segment_conv_backward(long threads, const float *x, long x_row, const float *earlier, long before,
                           const float *weight, long taps, const long *windows, const long *first, long rows,
                           long width, const float *y_grad, float *x_grad, float *weight_grad) {
    long block = LANES * ceil_div(width, LANES * threads);
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > 16384)
    for (long left = 0; left < width; left += block)
        for (long i = 0; i < rows; i++) {
            const long *window = windows + first[i];
            const float *from[taps];
            for (long tap = 0; tap < taps; tap++)
                from[tap] = input_at(window[tap], earlier, before, width, x, x_row) + left;
            ALONG(least(block, width - left)) {
                vec sum = {0};
                for (long tap = 0; tap < taps; tap++) sum += GET(from[tap]) * GET(weight + tap * width + left);
                vec open = 1 / (1 + exp_of(-sum));
                vec grad = GET(y_grad + i * width + left) * open * (1 + sum * (1 - open));
                for (long tap = 0; tap < taps; tap++) {
                    float *own = weight_grad + tap * width + left;
                    PUT(own, GET(own) + grad * GET(from[tap]));
                    if (window[tap] < before) continue;
                    float *to = x_grad + (window[tap] - before) * width + left;
                    PUT(to, grad * GET(weight + tap * width + left) + (tap < taps - 1 ? GET(to) : splat(0)));
                }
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
                recall(key_dim, strip, k + starts[s] * key_dim, q, read);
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

// A Head holds what the backward pass knows of one value head, each with a line for every row.
typedef struct {
    const long *starts, *parents;
    long segments, given, key_dim, value_dim, grad_row;
    const float *q, *k, *decay, *beta, *errors, *output_grad;
    float *correction_grad;  // the gradient of beta (v - k S)
} Head;

// Takes a strip of the matrix's gradient back through the rows, and writes its columns of `correction_grad`.
static void find_correction_grads(Head h, long left, float *grads) {
    long size = h.key_dim * STRIP, columns = h.value_dim - left;
    memset(grads, 0, 4 * h.segments * size);
    for (long s = h.segments - 1; s >= 0; s--) {
        Term recalled = {h.k};  // what the next token took from the matrix by recalling its key
        float decay = 1;
        for (long t = h.starts[s + 1] - 1; t >= h.starts[s]; t--) {
            const float *output_grad = h.output_grad + t * h.grad_row + left, *k = h.k + t * h.key_dim;
            fetch(output_grad - h.grad_row, STRIP);
            Term read = {h.q + t * h.key_dim, get(output_grad, columns, 1)};
            Strip grad = backward(h.key_dim, grads + s * size, decay, recalled, read, k);
            grad = plus(grad, inner(read.down, k, h.key_dim), read.across);
            put(h.correction_grad + t * h.value_dim + left, columns, grad);
            decay = h.decay[t], recalled = (Term){k, times(-decay * h.beta[t], grad)};
        }
        if (h.parents[s] >= h.given)
            hand_back(h.key_dim, grads + s * size, decay, recalled, grads + (h.parents[s] - h.given) * size);
    }
}

// The gradients of queries and keys are sums along the matrix's rows, so this takes a strip of the transposed matrix
// forward, and then one of its gradient back. No token's matrix is stored: the gradient of a log decay is the next
// token's plus a few dot products, and it is found afresh at the end of each segment, so rounding does not build up.
// Those products leave out what a token reads of its own correction, which cancels, and would drown a small decay.
static void find_key_grads(Head h, long left, const float *matrices, long matrices_step, float *ends, float *q_grad,
                           float *k_grad, float *decay_grad) {
    long depth = h.value_dim, size = depth * STRIP, columns = h.key_dim - left, last = h.starts[h.segments] - 1;
    float *grads = ends + h.segments * size;
    for (long s = 0; s < h.segments; s++) {
        float *strip = ends + s * size;
        if (h.parents[s] >= h.given) memcpy(strip, ends + (h.parents[s] - h.given) * size, 4 * size);
        else {
            memset(strip, 0, 4 * size);
            transpose(matrices + h.parents[s] * matrices_step + left * depth, depth, least(columns, STRIP), depth,
                      strip, STRIP);
        }
        Strip read[2];
        recall(depth, strip, h.correction_grad + h.starts[s] * depth, h.output_grad + h.starts[s] * h.grad_row, read);
        for (long t = h.starts[s], at = t * h.key_dim + left; t < h.starts[s + 1]; t++, at += h.key_dim) {
            fetch(h.output_grad + (t + 2) * h.grad_row, depth);
            Strip k = get(h.k + at, columns, 1), by_recalling = times(-h.decay[t] * h.beta[t], read[0]);
            Strip q = get(h.q + at, columns, 1), by_reading = times(h.decay[t], read[1]);
            float own = h.beta[t] * inner(h.errors + t * depth, h.output_grad + t * h.grad_row, depth);
            put(q_grad + at, columns, plus(plus(get(q_grad + at, columns, 1), 1, by_reading), own, k));
            put(k_grad + at, columns, plus(plus(get(k_grad + at, columns, 1), 1, by_recalling), own, q));
            decay_grad[t] = dot(q, by_reading) + dot(k, by_recalling);
            long next = least(t + 1, last);
            forward(depth, strip, h.decay[t], (Term){h.errors + t * depth, times(h.beta[t], k)},
                    h.correction_grad + next * depth, h.output_grad + next * h.grad_row, read);
        }
    }
    memset(grads, 0, 4 * h.segments * size);
    for (long s = h.segments - 1; s >= 0; s--) {
        float *strip = grads + s * size, decay = 1, later = 0;
        for (long i = 0; i < size; i += STRIP)
            later += dot(get(strip + i, STRIP, 1), get(ends + s * size + i, STRIP, 1));
        Term recalled = {h.correction_grad};
        for (long t = h.starts[s + 1] - 1, at = t * h.key_dim + left; t >= h.starts[s]; t--, at -= h.key_dim) {
            fetch(h.output_grad + (t - 1) * h.grad_row, depth);
            Term read = {h.output_grad + t * h.grad_row, get(h.q + at, columns, 1)};
            Strip k = get(h.k + at, columns, 1);
            Strip by_writing = times(h.beta[t], backward(depth, strip, decay, recalled, read, h.errors + t * depth));
            put(k_grad + at, columns, plus(get(k_grad + at, columns, 1), 1, by_writing));
            later = decay_grad[t] += later - dot(k, by_writing);
            decay = h.decay[t], recalled = (Term){h.correction_grad + t * depth, times(-decay * h.beta[t], k)};
        }
        if (h.parents[s] >= h.given) hand_back(depth, strip, decay, recalled, grads + (h.parents[s] - h.given) * size);
    }
}

// `scratch` has two strips for each thread and segment. `unit_grads`, of zeros, is like `units`, and `correction_grads`
// like `errors`. `decay_grads` is [strips of a key, heads, rows], to be summed by the caller.
void delta_scan_backward(long threads, const long *starts, const long *parents, long segments, const float *matrices,
                         long given, long key_heads, long heads, long key_dim, long value_dim, const float *decay,
                         const float *beta, const float *units, const float *scales, const float *errors,
                         float *scratch, const float *output_grad, float *unit_grads, float *correction_grads,
                         float *qkv_grad, float *decay_grads, float *beta_grad) {
    long rows = starts[segments], width = 2 * key_heads * key_dim + heads * value_dim, repeats = heads / key_heads;
    long key_strips = ceil_div(key_dim, STRIP), value_strips = ceil_div(value_dim, STRIP);
    long keys = key_heads * rows * key_dim, matrix = key_dim * value_dim;
    Head each[heads];
    for (long head = 0, at = 0; head < heads; head++, at += rows) {
        const float *q = units + head / repeats * rows * key_dim;
        each[head] = (Head){starts, parents, segments, given, key_dim, value_dim, heads * value_dim, q, q + keys,
                            decay + at, beta + at, errors + at * value_dim, output_grad + head * value_dim,
                            correction_grads + at * value_dim};
    }
#pragma omp parallel num_threads(threads)
    {
        long depth = key_dim > value_dim ? key_dim : value_dim;
        float *own = scratch + omp_get_thread_num() * 2 * segments * depth * STRIP;
#pragma omp for schedule(static)
        for (long task = 0; task < heads * value_strips; task++)
            find_correction_grads(each[task / value_strips], task % value_strips * STRIP, own);
#pragma omp for schedule(static)
        for (long task = 0; task < key_heads * key_strips; task++) {
            long key_head = task / key_strips, strip = task % key_strips;
            float *q_grad = unit_grads + key_head * rows * key_dim;
            for (long head = key_head * repeats; head < (key_head + 1) * repeats; head++)
                find_key_grads(each[head], strip * STRIP, matrices + head * matrix, heads * matrix, own, q_grad,
                               q_grad + keys, decay_grads + (strip * heads + head) * rows);
        }
#pragma omp for schedule(static)
        for (long t = 0; t < rows; t++) {
            float *to = qkv_grad + t * width;
            for (long head = 0, at = t; head < 2 * key_heads; head++, at += rows, to += key_dim) {
                const float *unit = units + at * key_dim, *grad = unit_grads + at * key_dim;
                float length = length_of(head, key_heads, key_dim);
                float pull = inner(unit, grad, key_dim) / length;
                ALONG(key_dim) PUT(to, (GET(grad) * length - GET(unit) * pull) * scales[at]);
            }
            for (long at = t; at < heads * rows; at += rows, to += value_dim) {
                const float *grad = correction_grads + at * value_dim;
                ALONG(value_dim) PUT(to, GET(grad) * beta[at]);
                beta_grad[at] = inner(grad, errors + at * value_dim, value_dim);
            }
        }
    }
}

// Gives the number of columns in a strip, by which the caller sizes its scratch memory.
void strip_columns(long threads, long *columns) { *columns = STRIP; }

// Recalls the key from a strip of one matrix, and then writes the corrected strip and reads it with the query.
INLINE void step_strip(long depth, long columns, const float *from, float *to, long row, float decay, float beta,
                       const float *q, const float *k, const float *value, float *output, const float *ahead) {
    Strip read;
    sweep(depth, columns, from, 0, row, 1, 0, 0, 1, &k, &read, 0);
    Term correction = {k, times(beta, plus(get(value, columns, 1), -decay, read))};
    sweep(depth, columns, from, to, row, decay, 1, &correction, 1, &q, &read, ahead);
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
            ALONG(width) {
                vec sum = {0};
                for (long tap = 0; tap < taps; tap++) {
                    vec input = GET(tap < taps - 1 ? from + tap * width : x + i * x_row);
                    sum += input * GET(weight + tap * width);
                    if (tap) PUT(to + (tap - 1) * width, input);
                }
                PUT(own, sum / (1 + exp_of(-sum)));
            }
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
