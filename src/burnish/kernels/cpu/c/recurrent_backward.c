// This kernel is the backward pass of `delta_scan`. It takes one value head and one segment of n <= CHUNK rows at a
// time, so that nearly all of its work is matrix products. Each sum is made by one thread in one order.
// With u = beta (v - k S) a token's correction, and D(t, s) the decay after token s up to token t, t's matrix is
//     D(t, start) S + the sum over s <= t of D(t, s) k[s] u[s].
// A query and a key both read that matrix, so they are stacked as 2 n readers, as are their readings' gradients.
#include "recurrent.h"

#define CHUNK 32

// A Head holds what the backward pass knows of one value head, each with a line for every row, and where it writes.
typedef struct {
    long key_dim, value_dim, grad_row;
    const float *q, *k, *decay, *beta, *errors, *output_grad;
    float *q_grad, *k_grad, *correction_grad, *decay_grad;
} Head;

// Work is a thread's scratch memory. Its lines are `row` apart and padded with zeros, and its matrices are transposed.
typedef struct {
    long row;
    float *readers, *read_grads, *reader_grads;        // 2 CHUNK lines each
    float *u, *u_grad, *k_across, *u_across, *turned;  // CHUNK lines each; the last three are [dim, CHUNK]
    float between[CHUNK][CHUNK], since_start[CHUNK];   // D(t, s) and D(t, start)
} Work;

static void product(long rows, long depth, Operand a, const float *b, long b_row, long columns, float *c, long c_row,
                    int add) {
    for (long j = 0; j < columns; j += PANEL) tiles(rows, depth, a, b + j, b_row, c + j, c_row, add);
}

INLINE void scaled(float *to, const float *from, long count, float scale) { ALONG(count) PUT(to, GET(from) * scale); }

// Rounds a tiny decay to 0, to keep later products out of the denormal range.
INLINE float flushed(float decay) { return decay < 1e-26f ? 0 : decay; }

// Writes the matrix at the end of a segment, given the one at its start.
static void find_end(Head h, Work *w, long top, long n, const float *start, float *end) {
    float decay = 1;
    for (long t = top + n - 1; t >= top; decay = flushed(decay * h.decay[t--])) {
        scaled(w->readers + (t - top) * w->row, h.k + t * h.key_dim, h.key_dim, 1);
        scaled(w->u + (t - top) * w->row, h.errors + t * h.value_dim, h.value_dim, decay * h.beta[t]);
    }
    scaled(end, start, h.value_dim * w->row, decay);
    product(h.value_dim, n, (Operand){w->u, 1, w->row}, w->readers, w->row, h.key_dim, end, w->row, GO_ON);
}

// Copies a segment's rows into the scratch memory, and multiplies out its decays.
static void gather(Head h, Work *w, long top, long n) {
    for (long i = 0, t = top; i < n; i++, t++) {
        fetch(h.output_grad + (t + 4) * h.grad_row, h.value_dim);
        scaled(w->readers + i * w->row, h.q + t * h.key_dim, h.key_dim, 1);
        scaled(w->readers + (n + i) * w->row, h.k + t * h.key_dim, h.key_dim, 1);
        scaled(w->read_grads + i * w->row, h.output_grad + t * h.grad_row, h.value_dim, 1);
        scaled(w->u + i * w->row, h.errors + t * h.value_dim, h.value_dim, h.beta[t]);
        w->since_start[i] = flushed((i ? w->since_start[i - 1] : 1) * h.decay[t]);
        for (long s = 0; s < CHUNK; s += LANES) {
            vec decay = splat(0);
            if (i) decay = AT(w->between[i - 1] + s) * h.decay[t];
            AT(w->between[i] + s) = choose(decay < 1e-26f, splat(0), decay);
        }
        w->between[i][i] = 1;
    }
    transpose(w->readers + n * w->row, w->row, n, h.key_dim, w->k_across, CHUNK);
    transpose(w->u, w->row, n, h.value_dim, w->u_across, CHUNK);
}

// Multiplies pairs [2 n, CHUNK] of a reader and a token by the decay between them. A key does not read its own token.
static void decayed(const Work *w, long n, const float *pairs, float *to) {
    for (long i = 0; i < 2 * n; i++)
        for (long s = 0; s < CHUNK; s += LANES) {
            vec decay = AT(w->between[i < n ? i : i - n] + s);
            AT(to + i * CHUNK + s) = choose(decay == 0, splat(0), AT(pairs + i * CHUNK + s) * decay);
        }
    for (long i = 0; i < n; i++) to[(n + i) * CHUNK + i] = 0;
}

// Writes the gradients of a segment's rows, given that of the matrix at its end, and adds to any `start_grad`.
// The gradient of a log decay is a sum of just the terms that it scales, so nothing cancels and drowns a small one.
static void find_grads(Head h, Work *w, long top, long n, const float *start, const float *end_grad,
                       float *start_grad) {
    long row = w->row, keys = h.key_dim, values = h.value_dim;
    float dots[2 * CHUNK * CHUNK], weights[2 * CHUNK * CHUNK], pulls[2 * CHUNK * CHUNK], by_end[CHUNK], by_start[CHUNK];
    float *k = w->readers + n * row, *recall_grads = w->read_grads + n * row, *k_grad = w->reader_grads + n * row;
    const float *until_end = w->between[n - 1];
    gather(h, w, top, n);

    // A correction is read by the end's matrix, by queries, and by later keys, whose own gradients must be found first.
    product(2 * n, keys, (Operand){w->readers, row, 1}, w->k_across, CHUNK, n, dots, CHUNK, REPLACE);
    decayed(w, n, dots, weights);
    product(values, keys, (Operand){end_grad, row, 1}, w->k_across, CHUNK, n, w->turned, CHUNK, REPLACE);
    transpose(w->turned, CHUNK, values, n, w->u_grad, row);
    for (long i = 0; i < n; i++) {
        scaled(w->u_grad + i * row, w->u_grad + i * row, values, until_end[i]);
        by_end[i] = inner(w->u + i * row, w->u_grad + i * row, values);
        scaled(w->u + i * row, w->u + i * row, values, until_end[i]);
    }
    product(n, n, (Operand){weights, 1, CHUNK}, w->read_grads, row, values, w->u_grad, row, GO_ON);
    for (long i = n - 1; i >= 0; i--) {
        Operand later = {weights + (n + i + 1) * CHUNK + i, 1, CHUNK};
        product(1, n - 1 - i, later, recall_grads + (i + 1) * row, row, values, w->u_grad + i * row, row, GO_ON);
        scaled(recall_grads + i * row, w->u_grad + i * row, values, -h.beta[top + i]);
        scaled(h.correction_grad + (top + i) * values, w->u_grad + i * row, values, 1);
    }

    // A reader reads the start's matrix and earlier corrections. A key also writes what later readers and the end see.
    product(2 * n, values, (Operand){w->read_grads, row, 1}, w->u_across, CHUNK, n, pulls, CHUNK, REPLACE);
    decayed(w, n, pulls, pulls);
    for (long i = 0; i < 2 * n; i++)
        scaled(w->read_grads + i * row, w->read_grads + i * row, values, w->since_start[i < n ? i : i - n]);
    product(2 * n, values, (Operand){w->read_grads, row, 1}, start, row, keys, w->reader_grads, row, REPLACE);
    for (long i = 0; i < n; i++)
        by_start[i] = inner(w->readers + i * row, w->reader_grads + i * row, keys) +
                      inner(k + i * row, k_grad + i * row, keys);
    product(2 * n, n, (Operand){pulls, CHUNK, 1}, k, row, keys, w->reader_grads, row, GO_ON);
    product(n, 2 * n, (Operand){pulls, 1, CHUNK}, w->readers, row, keys, k_grad, row, GO_ON);
    product(n, values, (Operand){w->u, row, 1}, end_grad, row, keys, k_grad, row, GO_ON);
    for (long i = 0; i < n; i++) {
        scaled(h.q_grad + (top + i) * keys, w->reader_grads + i * row, keys, 1);
        scaled(h.k_grad + (top + i) * keys, k_grad + i * row, keys, 1);
    }

    // A token's decay scales whatever was written before it and is read from it onward.
    float from_start = w->since_start[n - 1] * inner(start, end_grad, values * row);
    for (long i = n - 1; i >= 0; i--) {
        for (long s = 0, own = i * CHUNK, key = (n + i) * CHUNK; s < i; s++)
            by_end[s] += pulls[own + s] * dots[own + s] + pulls[key + s] * dots[key + s];
        float sum = from_start += by_start[i];
        for (long s = 0; s < i; s++) sum += by_end[s];
        h.decay_grad[top + i] = sum;
    }

    if (!start_grad) return;
    for (long j = 0; j < values * row; j += LANES) AT(start_grad + j) += w->since_start[n - 1] * AT(end_grad + j);
    product(values, 2 * n, (Operand){w->read_grads, 1, row}, w->readers, row, keys, start_grad, row, GO_ON);
}

// Gives each state its last child, or -1, and a slot for its gradient, which another takes once it is handed back.
// Slot 0 holds the zeros that a leaf ends with. The given states get no gradient.
static void plan_slots(const long *parents, long segments, long given, long *last_child, long *slots) {
    long unused[segments], unused_count = 0, next = 1;
    for (long state = 0; state < given + segments; state++) last_child[state] = -1, slots[state] = 0;
    for (long s = segments - 1; s >= 0; s--) {
        if (last_child[parents[s]] < 0) {
            last_child[parents[s]] = s;
            if (parents[s] >= given) slots[parents[s]] = unused_count ? unused[--unused_count] : next++;
        }
        if (slots[given + s]) unused[unused_count++] = slots[given + s];
    }
}

// No segment may be longer than CHUNK. `row` is a whole number of vectors, and at least either dim rounded up to CHUNK.
// Each thread that has a head needs `lines` of scratch: 11 CHUNK, and value_dim for each state and each slot.
// `unit_grads` is [2, heads, rows, key_dim], `correction_grads` is like `errors`, and `decay_grad` like `decay`.
void delta_scan_backward(long threads, const long *starts, const long *parents, long segments, const float *matrices,
                         long given, long key_heads, long heads, long key_dim, long value_dim, const float *decay,
                         const float *beta, const float *units, const float *scales, const float *errors,
                         float *scratch, long lines, long row, const float *output_grad, float *unit_grads,
                         float *correction_grads, float *qkv_grad, float *decay_grad, float *beta_grad) {
    long rows = starts[segments], width = 2 * key_heads * key_dim + heads * value_dim, repeats = heads / key_heads;
    long states = given + segments, size = value_dim * row, part = CHUNK * row, last_child[states], slots[states];
    plan_slots(parents, segments, given, last_child, slots);
#pragma omp parallel num_threads(threads)
    {
        float *own = scratch + omp_get_thread_num() * lines * row;
        float *ends = own + 11 * part, *grads = ends + states * size;
        Work w = {row, own, own + 2 * part, own + 4 * part, own + 6 * part, own + 7 * part, own + 8 * part,
                  own + 9 * part, own + 10 * part};
#pragma omp for schedule(static, 1)
        for (long head = 0; head < heads; head++) {
            long at = head * rows;
            const float *q = units + head / repeats * rows * key_dim;
            Head h = {key_dim, value_dim, heads * value_dim, q, q + key_heads * rows * key_dim, decay + at, beta + at,
                      errors + at * value_dim, output_grad + head * value_dim, unit_grads + at * key_dim,
                      unit_grads + (heads * rows + at) * key_dim, correction_grads + at * value_dim, decay_grad + at};
            memset(own, 0, 4 * (11 * part + given * size));
            for (long state = 0; state < given; state++)
                transpose(matrices + (state * heads + head) * key_dim * value_dim, value_dim, key_dim, value_dim,
                          ends + state * size, row);
            for (long s = 0; s < segments; s++)
                if (last_child[given + s] >= 0)
                    find_end(h, &w, starts[s], starts[s + 1] - starts[s], ends + parents[s] * size,
                             ends + (given + s) * size);
            memset(grads, 0, 4 * size);
            for (long s = segments - 1; s >= 0; s--) {
                float *start_grad = parents[s] < given ? 0 : grads + slots[parents[s]] * size;
                if (start_grad && last_child[parents[s]] == s) memset(start_grad, 0, 4 * size);
                find_grads(h, &w, starts[s], starts[s + 1] - starts[s], ends + parents[s] * size,
                           grads + slots[given + s] * size, start_grad);
            }
        }
#pragma omp for schedule(static)
        for (long top = 0; top < rows; top += CHUNK)
            for (long head = 0; head < 2 * key_heads + heads; head++)
                for (long t = top; t < least(top + CHUNK, rows); t++)
                    if (head < 2 * key_heads) {
                        const float *unit = units + (head * rows + t) * key_dim;
                        float *grad = unit_grads + (head * repeats * rows + t) * key_dim;
                        for (long other = 1; other < repeats; other++)
                            ALONG(key_dim) PUT(grad, GET(grad) + GET(grad + other * rows * key_dim));
                        float length = length_of(head, key_heads, key_dim), pull = inner(unit, grad, key_dim) / length;
                        float *to = qkv_grad + t * width + head * key_dim, scale = scales[head * rows + t];
                        ALONG(key_dim) PUT(to, (GET(grad) * length - GET(unit) * pull) * scale);
                    } else {
                        long value_head = head - 2 * key_heads, at = value_head * rows + t;
                        const float *grad = correction_grads + at * value_dim;
                        float *to = qkv_grad + t * width + 2 * key_heads * key_dim + value_head * value_dim;
                        scaled(to, grad, value_dim, beta[at]);
                        beta_grad[at] = inner(grad, errors + at * value_dim, value_dim);
                    }
    }
}
