// These kernels attend over pages of PAGE keys: on a token tree, to decode from the cache, and to extend a prefix.
// A page of keys is stored as [dim, PAGE] and one of values as [PAGE, wide], where wide is dim rounded up to PAGE.
// The queries that share a key head are taken together, and a page that none of them sees is never read.
// A token gets the same bits from all three, wherever its keys lie: its values are summed in the order of their
// positions, and its weights are summed exactly. So a reply that is read again goes on as if it had never stopped.
#include "vector.h"

#define PAGE 32
#define HIDDEN (-INFINITY)

// These two products are not inlined, because attention uses them in many places.
static void times_rows(long rows, long depth, const float *a, long a_row, const float *b, long columns, float *c,
                       long c_row, int add) {
    for (long j = 0; j < columns; j += PANEL)
        tiles(rows, depth, (Operand){a, a_row, 1}, b + j, columns, c + j, c_row, add);
}

static void add_transposed(long rows, long depth, const float *a, const float *b, long columns, float *c) {
    for (long j = 0; j < columns; j += PANEL)
        tiles(rows, depth, (Operand){a, 1, PAGE}, b + j, columns, c + j, columns, 1);
}

// Turns scores into weights in place, and gives the log of their sum.
static float softmax(float *scores, long count) {
    typedef double wide __attribute__((vector_size(8 * LANES)));
    vec peaks = splat(HIDDEN);
    wide mass = {0};
    for (long j = 0; j < count; j += LANES) peaks = larger(peaks, AT(scores + j));
    float peak = largest_of(peaks);
    for (long j = 0; j < count; j += LANES) {
        vec weight = AT(scores + j) = exp_of(AT(scores + j) - peak);
        mass += __builtin_convertvector(weight + 0x1p-9f - 0x1p-9f, wide);  // multiples of 2^-32, whose sum is exact
    }
    double total = 0;
    for (int i = 0; i < LANES; i++) total += mass[i];
    float inverse = 1 / total;
    for (long j = 0; j < count; j += LANES) AT(scores + j) *= inverse;
    return peak + logf(total);
}

INLINE void copy_scaled(float *to, long wide, const float *from, long dim, float scale) {
    for (long j = 0; j < wide; j += LANES) AT(to + j) = load(from + j, j < dim ? dim - j : 0, 0) * scale;
}

// A reply's own pages come from main memory, so each is asked for while the one before it is used.
INLINE void fetch(const float *start, long count) {
    for (long i = 0; i < count; i += 16) __builtin_prefetch(start + i, 0, 2);
}

// On a tree, every tensor is [rows, heads, dim] with its heads adjacent. `end` and `depth` are padded to whole pages.
typedef struct {
    const int *end, *depth;
    long rows, window;
} Tree;

// Lists the pages that the rows from `top` to `bottom` see, their own and the first row's ancestors', and counts them.
static long visible_pages(Tree tree, long top, long bottom, int *pages) {
    long count = 0, shallowest = tree.depth[top];
    for (long i = top; i < bottom; i++) shallowest = least(shallowest, tree.depth[i]);
    for (long first = 0; first < bottom; first += PAGE) {
        int seen = 0;
        for (long j = first; j < first + PAGE; j++)
            seen |= tree.end[j] > top && shallowest - tree.depth[j] < tree.window;
        if (seen) pages[count++] = first / PAGE;
    }
    return count;
}

INLINE ivec sees(Tree tree, int row, int first_key) {
    ivec keys;
    for (int i = 0; i < LANES; i++) keys[i] = first_key + i;
    ivec end = *(ivec *)(tree.end + first_key), depth = *(ivec *)(tree.depth + first_key);
    return (keys <= row) & (row < end) & (tree.depth[row] - depth < (int)tree.window);
}

// Copies [rows, heads, dim] into [heads, pages, dim, PAGE] and [heads, pages, PAGE, wide]. Either output may be null.
void paginate(long threads, const float *x, long x_row, long rows, long heads, long dim, float *by_dim, float *by_key) {
    long pages = ceil_div(rows, PAGE), wide = ceil_div(dim, PAGE) * PAGE;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long task = 0; task < heads * pages; task++) {
        const float *from = x + task % pages * PAGE * x_row + task / pages * dim;
        long count = least(PAGE, rows - task % pages * PAGE);
        if (by_dim && count < PAGE) memset(by_dim + task * dim * PAGE, 0, 4 * dim * PAGE);
        if (by_dim) transpose(from, x_row, count, dim, by_dim + task * dim * PAGE, PAGE);
        for (long i = 0; by_key && i < PAGE; i++)
            copy_scaled(by_key + (task * PAGE + i) * wide, wide, from + i * x_row, i < count ? dim : 0, 1);
    }
}

// A task is `block` rows of one key head. A thread's scratch is block * repeats * (2 wide + pages * PAGE) floats.
void tree_attention(long threads, const float *query, long query_row, const float *keys, const float *values,
                    const int *end, const int *depth, long rows, long kv_heads, long repeats, long dim, long window,
                    double scale, long block, float *scratch, long scratch_row, float *output, float *log_sums) {
    Tree tree = {end, depth, rows, window};
    long pages = ceil_div(rows, PAGE), wide = ceil_div(dim, PAGE) * PAGE, blocks = ceil_div(rows, block);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < kv_heads * blocks; task++) {
        long head = task / blocks, top = task % blocks * block, bottom = least(top + block, rows);
        int seen[pages];
        long count = visible_pages(tree, top, bottom, seen), span = count * PAGE, n = (bottom - top) * repeats;
        float *q = scratch + omp_get_thread_num() * scratch_row, *mixed = q + n * wide, *scores = mixed + n * wide;
        for (long i = 0; i < n; i++)
            copy_scaled(q + i * wide, wide,
                        query + (top + i / repeats) * query_row + (head * repeats + i % repeats) * dim, dim, scale);
        for (long p = 0; p < count; p++)
            times_rows(n, dim, q, wide, keys + (head * pages + seen[p]) * dim * PAGE, PAGE, scores + p * PAGE, span, 0);
        for (long row = top; row < bottom; row++)
            for (long j = 0; j < span; j += LANES) {
                ivec visible = sees(tree, row, seen[j / PAGE] * PAGE + j % PAGE);
                for (long i = (row - top) * repeats; i < (row - top + 1) * repeats; i++)
                    AT(scores + i * span + j) = choose(visible, AT(scores + i * span + j), splat(HIDDEN));
            }
#define PLACE(i) (((top + (i) / repeats) * kv_heads + head) * repeats + (i) % repeats)
        for (long i = 0; i < n; i++) log_sums[PLACE(i)] = softmax(scores + i * span, span);
        for (long p = 0, run; p < count; p += run) {  // adjacent pages make one longer product
            for (run = 1; run < 4 && p + run < count && seen[p + run] == seen[p] + run;) run++;
            times_rows(n, run * PAGE, scores + p * PAGE, span, values + (head * pages + seen[p]) * PAGE * wide, wide,
                       mixed, wide, p ? GO_ON : REPLACE);
        }
        for (long i = 0; i < n; i++) memcpy(output + PLACE(i) * dim, mixed + i * wide, 4 * dim);
    }
}

// A key head's blocks are split among `shares` tasks, each with its own zeroed sums [2, pages * PAGE, wide]. The caller
// adds those up, so the order of addition is fixed. A thread's scratch is block * repeats * (3 wide + 2 PAGE + 1).
void tree_attention_backward(long threads, const float *query, long query_row, const float *keys_by_dim,
                             const float *keys, const float *values_by_dim, const int *end, const int *depth, long rows,
                             long kv_heads, long repeats, long dim, long window, double scale, long block,
                             float *scratch, long scratch_row, const float *output, const float *log_sums,
                             const float *output_grad, long shares, float *query_grad, float *sums) {
    Tree tree = {end, depth, rows, window};
    long pages = ceil_div(rows, PAGE), wide = ceil_div(dim, PAGE) * PAGE;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < shares * kv_heads; task++)
        for (long top = task / kv_heads * block; top < rows; top += shares * block) {
            long head = task % kv_heads, bottom = least(top + block, rows), n = (bottom - top) * repeats;
            int seen[pages];
            long count = visible_pages(tree, top, bottom, seen);
            float *q = scratch + omp_get_thread_num() * scratch_row, *grad = q + n * wide, *q_grad = grad + n * wide;
            float *weights = q_grad + n * wide, *pulls = weights + n * PAGE, *mean_pull = pulls + n * PAGE;
            for (long i = 0; i < n; i++) {
                copy_scaled(q + i * wide, wide,
                            query + (top + i / repeats) * query_row + (head * repeats + i % repeats) * dim, dim, scale);
                copy_scaled(grad + i * wide, wide, output_grad + PLACE(i) * dim, dim, 1);
                vec along = {0};
                for (long j = 0; j < dim; j += LANES)
                    along += AT(grad + i * wide + j) * load(output + PLACE(i) * dim + j, dim - j, 0);
                mean_pull[i] = sum_of(along);
            }
            for (long p = 0; p < count; p++) {
                long page = head * pages + seen[p];
                times_rows(n, dim, q, wide, keys_by_dim + page * dim * PAGE, PAGE, weights, PAGE, 0);
                times_rows(n, dim, grad, wide, values_by_dim + page * dim * PAGE, PAGE, pulls, PAGE, 0);
                for (long row = top; row < bottom; row++)
                    for (long j = 0; j < PAGE; j += LANES) {
                        ivec visible = sees(tree, row, seen[p] * PAGE + j);
                        const float *log_sum = log_sums + (row * kv_heads + head) * repeats;
                        for (long r = 0, i = (row - top) * repeats; r < repeats; r++, i++) {
                            vec weight = choose(visible, exp_of(AT(weights + i * PAGE + j) - log_sum[r]), splat(0));
                            AT(weights + i * PAGE + j) = weight;
                            AT(pulls + i * PAGE + j) = weight * (AT(pulls + i * PAGE + j) - mean_pull[i]);
                        }
                    }
                add_transposed(PAGE, n, pulls, q, wide, sums + (2 * task * pages + seen[p]) * PAGE * wide);
                add_transposed(PAGE, n, weights, grad, wide, sums + ((2 * task + 1) * pages + seen[p]) * PAGE * wide);
                times_rows(n, PAGE, pulls, PAGE, keys + page * PAGE * wide, wide, q_grad, wide, p > 0);
            }
            for (long i = 0; i < n; i++)
                for (long j = 0; j < dim; j += LANES)
                    store(query_grad + PLACE(i) * dim + j, dim - j, AT(q_grad + i * wide + j) * (float)scale);
        }
}

// Decodes a token of each row. The pool is keys [pages, kv_heads, dim, PAGE] and values [pages, kv_heads, PAGE, wide].
// Each line of `groups` lists rows that share a prompt, padded with -1. A task is one group and
// one key head. It stores each row's new key and value, and reads the prompt once for all its rows. A thread's scratch
// is block * repeats * (2 wide + (prompt_width + reply_width) * PAGE) floats.
void decode_attention(long threads, const float *query, long query_row, const float *key, long key_row,
                      const float *value, long value_row, float *keys, float *values, const long *groups,
                      long group_count, long block, const long *prompt_pages, long prompt_width,
                      const long *reply_pages, long reply_width, const long *lengths, const long *written,
                      long kv_heads, long repeats, long dim, long window, double scale, float *scratch,
                      long scratch_row, float *output) {
    long wide = ceil_div(dim, PAGE) * PAGE;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < group_count * kv_heads; task++) {
        const long head = task % kv_heads, *group = groups + task / kv_heads * block;
        const long *prompt = prompt_pages + task / kv_heads * prompt_width, length = lengths[group[0]];
        long members = 0, prompt_span = ceil_div(length, PAGE) * PAGE, span = prompt_span + reply_width * PAGE;
        while (members < block && group[members] >= 0) members++;
        long n = members * repeats;
        float *q = scratch + omp_get_thread_num() * scratch_row, *mixed = q + n * wide, *scores = mixed + n * wide;
#define KEYS(page) (keys + ((page) * kv_heads + head) * dim * PAGE)
#define VALUES(page) (values + ((page) * kv_heads + head) * PAGE * wide)
        for (long i = 0; i < n; i++)
            copy_scaled(q + i * wide, wide,
                        query + group[i / repeats] * query_row + (head * repeats + i % repeats) * dim, dim, scale);
        for (long j = 0; j < length; j += PAGE)
            times_rows(n, dim, q, wide, KEYS(prompt[j / PAGE]), PAGE, scores + j, span, 0);
        for (long member = 0; member < members; member++) {
            const long row = group[member], *reply = reply_pages + row * reply_width, last = written[row];
            long first = member * repeats, own_span = (last / PAGE + 1) * PAGE, too_old = length + last + 1 - window;
            float *own = scores + first * span + prompt_span;
            fetch(KEYS(reply[last / PAGE]), dim * PAGE);
            for (long d = 0; d < dim; d++)
                KEYS(reply[last / PAGE])[d * PAGE + last % PAGE] = key[row * key_row + head * dim + d];
            memcpy(VALUES(reply[last / PAGE]) + last % PAGE * wide, value + row * value_row + head * dim, 4 * dim);
            for (long j = 0; j <= last; j += PAGE) {
                if (j + PAGE <= last) fetch(KEYS(reply[j / PAGE + 1]), dim * PAGE);
                else if (member + 1 < members) fetch(KEYS(reply_pages[group[member + 1] * reply_width]), dim * PAGE);
                times_rows(repeats, dim, q + first * wide, wide, KEYS(reply[j / PAGE]), PAGE, own + j, span, 0);
            }
            for (float *line = scores + first * span; line < scores + (first + repeats) * span; line += span) {
                for (long j = 0; j < too_old; j++) line[j < length ? j : j - length + prompt_span] = HIDDEN;
                for (long j = length; j < prompt_span; j++) line[j] = HIDDEN;
                for (long j = last + 1; j < own_span; j++) line[prompt_span + j] = HIDDEN;
                softmax(line, prompt_span + own_span);
            }
        }
        fetch(VALUES(reply_pages[group[0] * reply_width]), PAGE * wide);
        for (long j = 0; j < length; j += PAGE)
            times_rows(n, least(PAGE, length - j), scores + j, span, VALUES(prompt[j / PAGE]), wide, mixed, wide,
                       j ? GO_ON : REPLACE);
        for (long member = 0; member < members; member++) {
            const long *reply = reply_pages + group[member] * reply_width, last = written[group[member]];
            for (long j = 0, first = member * repeats; j <= last; j += PAGE) {
                if (j + PAGE <= last) fetch(VALUES(reply[j / PAGE + 1]), least(PAGE, last + 1 - j - PAGE) * wide);
                else if (member + 1 < members) fetch(VALUES(reply_pages[group[member + 1] * reply_width]), PAGE * wide);
                times_rows(repeats, least(PAGE, last + 1 - j), scores + first * span + prompt_span + j, span,
                           VALUES(reply[j / PAGE]), wide, mixed + first * wide, wide, GO_ON);
            }
        }
        for (long i = 0; i < n; i++)
            memcpy(output + ((group[i / repeats] * kv_heads + head) * repeats + i % repeats) * dim, mixed + i * wide,
                   4 * dim);
    }
}

// Attends for rows whose own and earlier keys are in the pool. blocks[block, 4] has a first row, a number of rows, the
// first row's position, and a row of tables[prompts, width]. A task is one block and one key head. A thread's scratch
// is rows * repeats * (2 wide + width * PAGE) floats.
void extend_attention(long threads, const float *query, long query_row, const float *keys, const float *values,
                      const long *blocks, long block_count, const long *tables, long width, long kv_heads, long repeats,
                      long dim, long window, double scale, float *scratch, long scratch_row, float *output) {
    long wide = ceil_div(dim, PAGE) * PAGE;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < block_count * kv_heads; task++) {
        const long head = task / block_count, *block = blocks + task % block_count * 4, top = block[0];
        const long skipped = block[2] < window ? 0 : (block[2] + 1 - window) / PAGE;  // pages behind every window
        const long *pages = tables + block[3] * width + skipped, first = block[2] - skipped * PAGE;
        long n = block[1] * repeats, length = first + block[1], span = ceil_div(length, PAGE) * PAGE;
        float *q = scratch + omp_get_thread_num() * scratch_row, *mixed = q + n * wide, *scores = mixed + n * wide;
        for (long i = 0; i < n; i++)
            copy_scaled(q + i * wide, wide,
                        query + (top + i / repeats) * query_row + (head * repeats + i % repeats) * dim, dim, scale);
        for (long j = 0; j < length; j += PAGE)
            times_rows(n, dim, q, wide, KEYS(pages[j / PAGE]), PAGE, scores + j, span, 0);
        for (long i = 0; i < n; i++) {
            long seen = first + i / repeats + 1;
            for (long j = 0; j < seen - window; j++) scores[i * span + j] = HIDDEN;
            for (long j = seen; j < span; j++) scores[i * span + j] = HIDDEN;
            softmax(scores + i * span, span);
        }
        for (long j = 0; j < length; j += PAGE)
            times_rows(n, least(PAGE, length - j), scores + j, span, VALUES(pages[j / PAGE]), wide, mixed, wide,
                       j ? GO_ON : REPLACE);
        for (long i = 0; i < n; i++) memcpy(output + PLACE(i) * dim, mixed + i * wide, 4 * dim);
    }
}
