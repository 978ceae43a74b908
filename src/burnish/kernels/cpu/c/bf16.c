// These kernels multiply matrices that are rounded to bf16, and sum and store the products in fp32.
// Both operands are first packed into blocks of SIDE lines by SIDE of depth, filled up with zeros. A block is two tiles
// of HALF lines each, and a tile's unit is a pair of bf16 values that are adjacent in depth. A left tile is stored as
// [line, pair] and a right one as [pair, line], which is what AMX and the AVX-512 dot product both read.
// Each sum is made by one thread in one order, so a row's result depends neither on its neighbours nor on the threads.
#include "vector.h"

#if defined(__AMX_BF16__) && defined(__linux__)
#define AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define SIDE 32
#define HALF 16
#define TILE (HALF * HALF)
#define BLOCK (2 * TILE)
#define CACHED_BLOCKS 256  // the left operand's blocks in a task, so that they stay in the second-level cache
#define TASK_PANELS 4

// Packs a tile from HALF lines of SIDE floats, or with `across` from SIDE rows that each hold one depth of HALF lines.
INLINE void pack_tile(const float *from, long row, int across, int right, float *to) {
    float turned[TILE], *plain = across == right ? to : turned;
    for (long i = 0; i < HALF; i++)
        if (across)
            for (long j = 0; j < HALF; j += LANES)
                AT(plain + i * HALF + j) = (vec)(rounded(AT(from + 2 * i * row + j)) >> 16 |
                                                 (rounded(AT(from + (2 * i + 1) * row + j)) & 0xffff0000));
        else
            for (long j = 0; j < SIDE; j += LANES)
                *(halves *)(plain + i * HALF + j / 2) = narrowed(AT(from + i * row + j));
    if (across != right) transpose(turned, HALF, HALF, HALF, to, HALF);
}

// `from` is [lines, depth], or with `across` [depth, lines]. `to` is [lines / SIDE, depth / SIDE, BLOCK].
// With `narrow`, `from` holds bf16 values.
void pack_bf16(long threads, const float *from, long narrow, long from_row, long lines, long depth, long across,
               long right, float *to) {
    long rows = across ? depth : lines, columns = across ? lines : depth, steps = ceil_div(depth, SIDE);
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > SIDE)
    for (long top = 0; top < rows; top += SIDE)
        for (long left = 0; left < columns; left += SIDE) {
            float edge[SIDE * SIDE], *block = to + (across ? left * steps + top : top * steps + left) / SIDE * BLOCK;
            const float *square = from + top * from_row + left;
            long row = from_row;
            if (narrow) {
                for (long i = 0; i < SIDE; i++)
                    for (long j = 0; j < SIDE; j += LANES) {
                        const short *values = (const short *)from + (top + i) * from_row + left + j;
                        int inside = top + i < rows && left + j < columns;
                        AT(edge + i * SIDE + j) = inside ? load_bf16(values, columns - left - j) : splat(0);
                    }
                square = edge, row = SIDE;
            } else if (top + SIDE > rows || left + SIDE > columns) {
                memset(edge, 0, sizeof edge);
                for (long i = 0; i < least(SIDE, rows - top); i++)
                    memcpy(edge + i * SIDE, square + i * row, 4 * least(SIDE, columns - left));
                square = edge, row = SIDE;
            } else
                for (long i = 0; i < SIDE; i++) {
                    __builtin_prefetch(square + i * row + 2 * SIDE, 0, 2);
                    __builtin_prefetch(square + i * row + 2 * SIDE + HALF, 0, 2);
                }
            pack_tile(square, row, across, right, block);
            pack_tile(square + (across ? HALF : HALF * row), row, across, right, block + TILE);
        }
}

// An Ahead says what to prefetch while a square of the result is summed: `lines` cache lines at each step.
typedef struct {
    const float *at;
    long lines;
} Ahead;

INLINE void fetch_ahead(Ahead *ahead) {
    for (long i = 0; i < ahead->lines; i++, ahead->at += 16) __builtin_prefetch(ahead->at, 0, 2);
}

#if defined(__AVX512BF16__) && LANES == 16
#define STRIP 8
INLINE vec add_products(vec sum, unsigned a, pairs b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(a), (__m512bh)b);
}
#else
#define STRIP 4
INLINE vec add_products(vec sum, unsigned a, pairs b) {
    pairs both = a + (pairs){0};
    return sum + (vec)(both << 16) * (vec)(b << 16) + (vec)(both & 0xffff0000) * (vec)(b & 0xffff0000);
}
#endif

// Computes one square of the result, of which only the first `height` rows are wanted.
static void square_by_vectors(long height, long steps, const float *a, const float *b, float *c, long c_row, int add,
                              Ahead ahead) {
    long strips = ceil_div(height, STRIP);
    ahead.lines = ceil_div(ahead.lines, strips);
    for (long top = 0; top < height; top += STRIP)
        for (long left = 0; left < HALF; left += LANES) {
            vec sums[STRIP][2] = {0};
            for (long step = 0; step < steps; step++) {
                if (left == 0) fetch_ahead(&ahead);
                const unsigned *strip = (const unsigned *)a + step * BLOCK + top * HALF;
                for (long pair = 0; pair < HALF; pair++)
#pragma GCC unroll 8
                    for (int i = 0; i < STRIP; i++)
#pragma GCC unroll 2
                        for (int v = 0; v < 2; v++)
                            sums[i][v] = add_products(sums[i][v], strip[i * HALF + pair],
                                                      (pairs)AT(b + step * BLOCK + v * TILE + pair * HALF + left));
            }
#pragma GCC unroll 8
            for (int i = 0; i < STRIP; i++)
#pragma GCC unroll 2
                for (int v = 0; v < 2; v++) {
                    float *to = c + (top + i) * c_row + v * HALF + left;
                    if (add) sums[i][v] += AT(to);
                    AT(to) = sums[i][v];
                }
        }
}

#ifdef AMX
static const struct {
    char palette, reserved[15];
    short row_bytes[16];
    char rows[16];
} EIGHT_WHOLE_TILES = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

// The intrinsics do not tell the compiler which memory they touch, hence the barriers.
static void square_by_tiles(long height, long steps, const float *a, const float *b, float *c, long c_row, int add,
                            Ahead ahead) {
    float *lower = c + HALF * c_row;
    __asm__ volatile("" ::: "memory");
    if (add) {
        _tile_loadd(0, c, 4 * c_row);
        _tile_loadd(1, c + HALF, 4 * c_row);
        _tile_loadd(2, lower, 4 * c_row);
        _tile_loadd(3, lower + HALF, 4 * c_row);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (; steps; steps--, a += BLOCK, b += BLOCK) {
        _tile_stream_loadd(4, a, 64);
        _tile_loadd(6, b, 64);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, b + TILE, 64);
        _tile_dpbf16ps(1, 4, 7);
        _tile_stream_loadd(5, a + TILE, 64);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
        fetch_ahead(&ahead);
    }
    _tile_stored(0, c, 4 * c_row);
    _tile_stored(1, c + HALF, 4 * c_row);
    _tile_stored(2, lower, 4 * c_row);
    _tile_stored(3, lower + HALF, 4 * c_row);
    __asm__ volatile("" ::: "memory");
}

static int amx_allowed;

// Linux gives a process the tile registers only on request: ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA. They are then
// used if they agree with the vectors on small whole numbers, where no order of addition rounds.
__attribute__((constructor)) static void ask_for_amx(void) {
    if (syscall(SYS_arch_prctl, 0x1023, 18)) return;
    float a[2 * BLOCK], b[2 * BLOCK], c[2][SIDE * SIDE];
    for (long i = 0; i < 2 * BLOCK; i++) {
        unsigned left = (0x4000 + i % 7 * 0x40) << 16 | (0x4000 + i % 5 * 0x40);
        unsigned right = (0x4000 + i % 3 * 0x40) << 16 | (0xc000 + i % 11 * 0x40);
        memcpy(a + i, &left, 4), memcpy(b + i, &right, 4);
    }
    _tile_loadconfig(&EIGHT_WHOLE_TILES);
    for (int add = 0; add < 2; add++) {
        square_by_vectors(SIDE, 2, a, b, c[0], SIDE, add, (Ahead){0});
        square_by_tiles(SIDE, 2, a, b, c[1], SIDE, add, (Ahead){0});
    }
    _tile_release();
    amx_allowed = !memcmp(c[0], c[1], sizeof c[0]);
}
#endif

// c[rows, columns] = left[rows, depth] right[columns, depth]^T, or is increased by it.
void multiply_bf16(long threads, const float *left, const float *right, long rows, long depth, long columns, float *c,
                   long c_row, long add) {
    long steps = ceil_div(depth, SIDE), strips = ceil_div(rows, SIDE), panels = ceil_div(columns, SIDE);
    long chunks = ceil_div(strips, ceil_div(CACHED_BLOCKS, steps)), tasks = ceil_div(panels, TASK_PANELS);
#pragma omp parallel num_threads(threads)
    {
        __auto_type square = square_by_vectors;
#ifdef AMX
        if (amx_allowed) _tile_loadconfig(&EIGHT_WHOLE_TILES), square = square_by_tiles;
#endif
#pragma omp for schedule(guided) nowait
        for (long task = 0; task < chunks * tasks; task++) {
            long first = task / tasks * strips / chunks, last = (task / tasks + 1) * strips / chunks;
            for (long panel = task % tasks * panels / tasks; panel < (task % tasks + 1) * panels / tasks; panel++)
                for (long strip = first; strip < last; strip++) {
                    const float *a = left + strip * steps * BLOCK, *b = right + panel * steps * BLOCK;
                    // Each strip fetches its share of the next panel, which may be as far away as main memory.
                    long share = ceil_div(BLOCK / 16, last - first);
                    Ahead ahead = {b + steps * (BLOCK + (strip - first) * share * 16), share};
                    long height = least(SIDE, rows - strip * SIDE), width = least(SIDE, columns - panel * SIDE);
                    float *to = c + (strip * c_row + panel) * SIDE, edge[SIDE * SIDE];
                    float *next = strip + 1 < last ? to + SIDE * c_row : c + (first * c_row + panel + 1) * SIDE;
                    for (long i = 0; i < SIDE; i++) {
                        __builtin_prefetch(next + i * c_row, 1, 2);
                        __builtin_prefetch(next + i * c_row + HALF, 1, 2);
                    }
                    if (height == SIDE && width == SIDE) {
                        square(height, steps, a, b, to, c_row, add, ahead);
                        continue;
                    }
                    for (long i = 0; add && i < height; i++) memcpy(edge + i * SIDE, to + i * c_row, 4 * width);
                    square(height, steps, a, b, edge, SIDE, add, ahead);
                    for (long i = 0; i < height; i++) memcpy(to + i * c_row, edge + i * SIDE, 4 * width);
                }
        }
#ifdef AMX
        if (amx_allowed) _tile_release();
#endif
    }
}

// Packs the rows and multiplies them in one call, since a decoding batch takes little longer than the call itself.
void project_bf16(long threads, const float *x, long x_row, const float *right, long rows, long depth, long columns,
                  float *c, float *left) {
    pack_bf16(threads, x, 0, x_row, rows, depth, 0, 0, left);
    multiply_bf16(threads, left, right, rows, depth, columns, c, columns, 0);
}
